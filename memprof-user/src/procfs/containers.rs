//! The names of containers, where the host reveals them.

use std::collections::HashMap;

use super::System;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Container {
    pub name: String,
    /// Both empty outside Kubernetes.
    pub pod: String,
    pub namespace: String,
}

impl System {
    /// By id. The kubelet names each container's log `POD_NAMESPACE_NAME-ID.log`.
    pub fn kubernetes_containers(&self) -> HashMap<String, Container> {
        let container = |entry: std::fs::DirEntry| {
            let file = entry.file_name().into_string().ok()?;
            let (names, id) = file.strip_suffix(".log")?.rsplit_once('-')?;
            let mut names = names.splitn(3, '_').map(str::to_owned);
            Some((id.to_owned(), Container { pod: names.next()?, namespace: names.next()?, name: names.next()? }))
        };
        std::fs::read_dir(self.path("var/log/containers"))
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(container)
            .collect()
    }

    pub fn docker_container(&self, id: &str) -> Option<Container> {
        id.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(())?;
        let settings = self.text(format!("var/lib/docker/containers/{id}/config.v2.json"))?;
        let name = serde_json::from_str::<serde_json::Value>(&settings).ok()?["Name"]
            .as_str()?
            .trim_start_matches('/')
            .to_owned();
        Some(Container { name, ..Container::default() })
    }
}
