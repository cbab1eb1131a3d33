//! Splits a recording by service, with labels whose number stays bounded.

use std::collections::BTreeMap;

use crate::model::{self, Recording, Task};
use crate::procfs::{Container, System};

pub const SERVICE: &str = "service_name";
/// Pyroscope takes 30 in all, and adds some of its own.
pub const MAX_OWN_LABELS: usize = 16;
/// Of one recording. The rest, the least busy, are one service.
const MAX_SERIES: usize = 100;
const MAX_VALUE_CHARS: usize = 200;

pub type Labels = BTreeMap<String, String>;

/// By stack and by the name of the process, a value for each of the recording's events.
pub type Rows<'a> = BTreeMap<(u32, &'a str), Vec<i64>>;

pub struct Series<'a> {
    pub labels: Labels,
    pub rows: Rows<'a>,
}

/// The systemd service that a cgroup belongs to, without its instance. A user's session and a one-off job are none.
fn unit(cgroup: &str) -> Option<&str> {
    let name = cgroup.rsplit('/').find_map(|part| part.strip_suffix(".service"))?.split('@').next()?;
    Some(name).filter(|name| *name != "user" && !name.starts_with("run-"))
}

/// Without the numbers that kernel threads and workers have after their names.
fn program(name: &str) -> &str {
    let name = name.split('/').find(|part| !part.is_empty()).unwrap_or(name);
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_numbered =
        name.len() - stem.len() >= 3 || stem.len() < name.len() && stem.ends_with(['-', '_', ':', ' ', '#']);
    Some(if is_numbered { stem.trim_end_matches(['-', '_', ':', ' ', '#']) } else { name })
        .filter(|name| !name.is_empty())
        .unwrap_or("unknown")
}

fn labels_of(task: &Task, container: Option<Container>) -> Labels {
    let Container { name, pod, namespace } = container.unwrap_or_default();
    let service = match () {
        () if !namespace.is_empty() => format!("{namespace}/{name}"),
        () if !name.is_empty() => name.clone(),
        () => {
            unit(&task.cgroup).filter(|_| task.container.is_empty()).unwrap_or(program(&task.process_name)).to_owned()
        }
    };
    // A container without a name gets no label, since there is no end to their ids.
    let all = [(SERVICE, service), ("container", name), ("pod", pod), ("namespace", namespace)];
    let label = |(name, value): (&str, String)| (name.to_owned(), value.chars().take(MAX_VALUE_CHARS).collect());
    all.into_iter().filter(|(_, value)| !value.is_empty()).map(label).collect()
}

/// `own` are the user's labels, which win.
pub fn split<'a>(recording: &'a Recording, system: &System, own: &Labels) -> Vec<Series<'a>> {
    let has_containers = recording.tasks.iter().any(|task| !task.container.is_empty());
    let known = if has_containers { system.kubernetes_containers() } else { Default::default() };
    let (mut containers, mut all) = (BTreeMap::new(), indexmap::IndexMap::<Labels, Rows<'a>>::new());
    let host = Some(("host".to_owned(), recording.run.host.clone())).filter(|(_, host)| !host.is_empty());
    let complete = |labels: Labels| labels.into_iter().chain(host.clone()).chain(own.clone()).collect::<Labels>();
    let series_of = |task: &'a Task| {
        let id = task.container.as_str();
        let container =
            containers.entry(id).or_insert_with(|| known.get(id).cloned().or_else(|| system.docker_container(id)));
        let entry = all.entry(complete(labels_of(task, container.clone())));
        let index = entry.index();
        entry.or_default();
        index
    };
    let by_task: Vec<_> = recording.tasks.iter().map(series_of).collect();
    let zeros = || vec![0; recording.events.len()];
    for sample in &recording.samples {
        let key = (sample.stack, recording.tasks[sample.task as usize].process_name.as_str());
        all[by_task[sample.task as usize]].entry(key).or_insert_with(zeros)[sample.event as usize] +=
            sample.value as i64;
    }
    all.retain(|_, rows| !rows.is_empty());
    if all.len() > MAX_SERIES {
        let total = |rows: &Rows<'_>, event| {
            recording.event_index(event).map(|event| rows.values().map(|values| values[event as usize]).sum::<i64>())
        };
        all.sort_by_cached_key(|_, rows| {
            std::cmp::Reverse([model::CPU, model::PAGE_LIVE].map(|event| total(rows, event)))
        });
        let rest = all.split_off(MAX_SERIES - 1);
        let other = all.entry(complete([(SERVICE.to_owned(), "other".to_owned())].into())).or_default();
        for (key, values) in rest.into_values().flatten() {
            other.entry(key).or_insert_with(zeros).iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        }
    }
    all.into_iter().map(|(labels, rows)| Series { labels, rows }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_is_its_unit_or_else_its_program_without_numbers() {
        let service = |cgroup: &str, name: &str| {
            labels_of(&Task { cgroup: cgroup.into(), process_name: name.into(), ..Task::default() }, None)[SERVICE]
                .clone()
        };
        assert_eq!(service("/system.slice/system-getty.slice/getty@tty1.service", "agetty"), "getty");
        assert_eq!(service("/user.slice/user@1000.service/app.slice/term.scope", "python3"), "python3");
        assert_eq!(
            [service("/", "kworker/u4:1"), service("/", "worker-7"), service("", "")],
            ["kworker", "worker", "unknown"]
        );
    }
}
