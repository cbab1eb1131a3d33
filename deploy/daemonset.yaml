# Set the image and the server. The namespace has to allow hostPID and host paths.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: memprof
spec:
  selector:
    matchLabels: { app: memprof }
  template:
    metadata:
      labels: { app: memprof }
    spec:
      hostPID: true
      # Pods are named from the kubelet's logs, so the agent needs no access to the API.
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: { kubernetes.io/os: linux }
      tolerations:
        - { operator: Exists, effect: NoSchedule }
      containers:
        - name: memprof
          image: memprof
          args:
            - agent
            - --dir=/var/lib/memprof
            - --pyroscope=http://pyroscope:4040
            - --host=$(NODE)
            - --metrics=0.0.0.0:9464
          env:
            - { name: NODE, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
          ports:
            - { name: metrics, containerPort: 9464 }
          readinessProbe:
            httpGet: { path: /health, port: metrics }
          resources:
            requests: { cpu: 10m, memory: 64Mi }
            limits: { memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: { type: RuntimeDefault }
            # The default profile keeps a container from reading any process outside it.
            appArmorProfile: { type: Unconfined }
            capabilities:
              drop: [ALL]
              # Debian and Ubuntu also want SYS_ADMIN, unless kernel.perf_event_paranoid is 2 or lower.
              add: [BPF, PERFMON, SYS_PTRACE, CHECKPOINT_RESTORE, DAC_READ_SEARCH, SYSLOG]
          volumeMounts:
            - { name: windows, mountPath: /var/lib/memprof }
            - { name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true }
            - { name: container-names, mountPath: /var/log/containers, readOnly: true }
      volumes:
        - { name: windows, hostPath: { path: /var/lib/memprof, type: DirectoryOrCreate } }
        - { name: cgroups, hostPath: { path: /sys/fs/cgroup, type: Directory } }
        - { name: container-names, hostPath: { path: /var/log/containers, type: Directory } }
