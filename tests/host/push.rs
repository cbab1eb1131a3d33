use std::collections::BTreeSet;

use memprof::model::Recording;
use memprof::store;
use memprof_tests::Sandbox;
use serde_json::json;

const SERVER: &str = "http://$(cat address)";

/// Writes the latest recording again, as another machine or another hour would have made it.
fn edit(sandbox: &Sandbox, name: &str, change: impl FnOnce(&mut Recording)) {
    let mut recording = store::read(&sandbox.path("recording.memprof")).unwrap();
    change(&mut recording);
    sandbox.write(name, store::encode(&recording).unwrap());
}

#[test]
fn both_servers_decode_the_recordings_stacks_totals_and_labels() {
    let sandbox = Sandbox::default();
    sandbox.run(
        "cp $W/split $(printf 'odd\\377name')
         memprof record --heap --heap-interval 64K -e +off-cpu,page-faults -- sh -c './odd* 0.2; sleep 0.1; job 0.3'",
    );
    let host = sandbox.info()["run"]["host"].clone();
    let types = [
        ("cpu", "process_cpu:cpu:nanoseconds"),
        ("off-cpu", "off_cpu:off_cpu:nanoseconds"),
        ("page-faults", "events:page_faults:count"),
        ("page-alloc", "pages:alloc_space:bytes"),
        ("page-live", "pages:inuse_space:bytes"),
        ("heap-alloc", "memory:alloc_space:bytes"),
        ("heap-live-objects", "memory:inuse_objects:count"),
    ];
    for protocol in ["pyroscope", "otlp"] {
        let _sink = sandbox.sink(protocol);
        sandbox.run(&format!(
            "memprof push recording.memprof --{protocol} {SERVER}/ --label region=eu --label service_name=mine"
        ));
        for (event, kind) in types {
            let in_otlp = format!("{}:{}", event.replace('-', "_"), kind.rsplit(':').next().unwrap());
            sandbox.assert_received(if protocol == "otlp" { &in_otlp } else { kind }, "recording.memprof", event);
        }
        let labels = match protocol {
            "otlp" => json!({"service.name": "mine", "host.name": host, "region": "eu"}),
            _ => {
                json!({"__name__": "process_cpu", "__delta__": "false", "service_name": "mine", "host": host, "region": "eu"})
            }
        };
        assert_eq!(sandbox.received()[0]["labels"], labels);
    }
}

#[test]
fn services_are_named_after_containers_and_units_and_their_number_is_bounded() {
    let (sandbox, id) = (Sandbox::default(), "ab".repeat(32));
    let _sink = sandbox.sink("pyroscope");
    sandbox.run("memprof record -e cpu -- split 0.1");
    let labels_in = |cgroup: String, set_up: &str| {
        edit(&sandbox, "edited", |recording| {
            recording.tasks.iter_mut().for_each(|task| {
                (task.cgroup, task.container) = (cgroup.clone(), memprof::process::container_id(&cgroup).into())
            });
        });
        sandbox.isolated(&format!("mount -t tmpfs none /var/log; mount -t tmpfs none /var/lib; {set_up}; memprof push edited --pyroscope {SERVER}"));
        let labels = &sandbox.received().pop().unwrap()["labels"];
        ["service_name", "container", "pod", "namespace"]
            .map(|name| labels[name].as_str().unwrap_or_default())
            .join(" ")
    };
    let kubelet = format!("mkdir /var/log/containers; touch /var/log/containers/web-5d_shop_side-car-{id}.log");
    let docker = format!(
        "mkdir -p /var/lib/docker/containers/{id}; echo '{{\"Name\": \"/db\"}}' > /var/lib/docker/containers/{id}/config.v2.json"
    );
    assert_eq!(labels_in(format!("/kubepods/pod1/{id}"), &kubelet), "shop/side-car side-car web-5d shop");
    assert_eq!(labels_in(format!("/system.slice/docker-{id}.scope"), &docker), "db db  ");
    assert_eq!(labels_in(format!("/other/{id}"), "true"), "split   ");
    assert_eq!(labels_in("/system.slice/nginx.service".to_owned(), "true"), "nginx   ");

    let _sink = sandbox.sink("pyroscope");
    sandbox.run(&format!(
        "for i in $(seq 130); do ln -s $W/job ${{i}}x; done; memprof record -e pages -- sh -c 'for job in ./*x; do $job 0.02; done'
         memprof push recording.memprof --pyroscope {SERVER}"
    ));
    let services: BTreeSet<_> =
        sandbox.received().iter().map(|profile| profile["labels"]["service_name"].to_string()).collect();
    assert!(services.len() == 100 && services.contains("\"other\""), "{services:?}");
    sandbox.assert_received("pages:alloc_space:bytes", "recording.memprof", "page-alloc");
}

#[test]
fn a_large_profile_is_split_and_an_old_one_is_refused_with_the_remedy() {
    let sandbox = Sandbox::default();
    let _sink = sandbox.sink("pyroscope");
    sandbox.write("large", (0..40_000).map(|index| format!("main;{index:0200} {}\n", index + 1)).collect::<String>());
    sandbox.run(&format!("memprof push large --pyroscope {SERVER}"));
    sandbox.assert_received("events:samples:count", "large", "samples");
    let times: BTreeSet<_> =
        sandbox.received().iter().map(|profile| profile["time"].as_u64().unwrap() / 1_000_000).collect();
    assert!(times.len() > 3 && times.len() == sandbox.received().len());

    sandbox.run("memprof record -e cpu -- split 0.1");
    edit(&sandbox, "old", |recording| recording.run.start_unix_ns -= 7_200_000_000_000);
    sandbox.refuses(&format!("memprof push old --pyroscope {SERVER}"), &["HTTP 400", "--now"]);
    sandbox.run(&format!("memprof push old --now --pyroscope {SERVER}"));
}

#[test]
fn through_an_outage_a_slow_server_a_rate_limit_and_a_restart_every_window_arrives_once() {
    let sandbox = Sandbox::default();
    let _sink = sandbox.sink("pyroscope");
    let agent =
        format!("agent --window 300ms --max-cpu 50% -e cpu -F 99 --label service_name=all --pyroscope {SERVER}");
    sandbox.isolated(&format!(
        "split 100 & printf down > mode; {agent}; windows 11; test ! -s received
         printf slow > mode; windows 15; printf busy > mode; await 'grep -q 429 log'; windows 18; kill -9 $A; wait $A || true; cp log first
         rm mode; {agent}; await '[ $(wc -l < received) -gt 20 ]'; finish"
    ));
    sandbox.assert_received("process_cpu:cpu:nanoseconds", "d", "cpu");
    sandbox.run("cp first log");
    let memory: Vec<_> =
        sandbox.logged("window").iter().map(|window| window["memory_bytes"].as_f64().unwrap()).collect();
    assert!(memory[17] < memory[4] + 3e6, "{memory:?}");
    let pauses: BTreeSet<_> =
        sandbox.logged("push-failed").iter().map(|failure| failure["retry_seconds"].to_string()).collect();
    assert!(pauses.len() > 5 && pauses.len() == sandbox.logged("push-failed").len(), "{pauses:?}");

    // What is refused is not sent again, and what has grown too old is not sent at all.
    sandbox.isolated(&format!(
        "split 100 & printf down > mode; {agent}; windows 2; kill -9 $A; wait $A || true
         last=$(ls d/*ms.memprof | tail -1); mv $last $(echo $last | sed 's/_20../_2001/')
         printf refusing > mode; {agent}; windows 3; finish"
    ));
    assert!(
        sandbox.logged("push-skipped")[0]["windows"] == 1
            && sandbox.logged("push-refused").len() >= 3
            && sandbox.logged("push-failed").is_empty()
    );
}

#[test]
fn the_agent_pushes_every_window_over_otlp() {
    let sandbox = Sandbox::default();
    let _sink = sandbox.sink("otlp");
    sandbox.isolated(&format!("agent --window 300ms -F 99 --otlp {SERVER}; job 5; finish"));
    sandbox.assert_received("cpu:nanoseconds", "d", "cpu");
    sandbox.assert_received("page_alloc:bytes", "d", "page-alloc");
}

#[test]
fn tls_is_verified_and_a_secret_goes_nowhere_but_to_its_server() {
    let sandbox = Sandbox::default();
    sandbox.run(
        "memprof record -e cpu -- split 0.1; echo hunter2 > token; printf 'me:hunter2\\r\\n' > password
         key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'; openssl req -x509 $key -keyout ca.key -out ca.pem -subj /CN=ca
         for name in server client; do
             openssl req -x509 -CA ca.pem -CAkey ca.key $key -keyout $name.key -out $name.pem -subj /CN=$name \
                 -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
         done",
    );
    let _sink = sandbox.sink("pyroscope server.pem server.key ca.pem");
    let (bare, identity) = (
        "memprof push recording.memprof --pyroscope https://$(cat address)",
        "--cert-file client.pem --key-file client.key",
    );
    sandbox.refuses(&format!("{bare} {identity}"), &["TLS", "--ca-file"]);
    let push = format!("{bare} {identity} --ca-file ca.pem");
    sandbox.run(&format!("MEMPROF_TENANT=team {push} --bearer-token-file token; {push} --basic-auth-file password"));
    let received = sandbox.received();
    assert!(received[0]["authorization"] == "Bearer hunter2" && received[0]["tenant"] == "team");
    assert_eq!(received.last().unwrap()["authorization"], "Basic bWU6aHVudGVyMg==");

    for (mode, words) in [("moved", ["307", "never followed"]), ("refusing", ["400", "Bearer [left-out]"])] {
        sandbox.write("mode", mode);
        sandbox.refuses(&format!("MEMPROF_BEARER_TOKEN=hunter2 {push}"), &words);
    }
    let in_url = sandbox.try_run("memprof push recording.memprof --pyroscope https://me:hunter2@$(cat address)");
    assert!(in_url.code == 2 && !in_url.stderr.contains("hunter2") && !sandbox.path("followed").exists(), "{in_url:?}");
}
