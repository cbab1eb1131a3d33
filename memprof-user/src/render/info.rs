//! What is in a recording, as text and as JSON.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::summary;
use super::text::{amount, clipped, duration, printable, table, utc};
use crate::analysis::totals::{Totals, by_memory, by_process, cpi};
use crate::model::{Recording, Unit};

const PROCESSES_SHOWN: usize = 20;

/// By event, then by process.
fn process_totals(recording: &Recording) -> Vec<Vec<u64>> {
    (0..recording.events.len() as u32).map(|event| by_process(recording, event)).collect()
}

pub fn text(recording: &Recording) -> String {
    let run = &recording.run;
    let machine = format!(
        "{} on {}: Linux {}, {}, {} CPUs",
        utc(run.start_unix_ns),
        run.host,
        run.kernel,
        run.architecture,
        run.cpus
    );
    let mut parts = vec![
        format!("{}{}\n", summary::headline(recording), printable(if run.is_imported { "" } else { &machine })),
        summary::totals(recording),
        processes(recording),
    ];
    parts.push(summary::remarks(recording));
    parts.extend(run.cost.map(|cost| {
        let (cpu, memory) = (duration(cost.cpu_ns), amount(cost.peak_rss_bytes, Unit::Bytes));
        format!(
            "  memprof {} used {cpu} of CPU and {memory} of memory, not counting its time in BPF.\n",
            printable(&run.memprof_version)
        )
    }));
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

fn processes(recording: &Recording) -> String {
    let totals = process_totals(recording);
    let mut order: Vec<usize> = (0..recording.processes.len()).collect();
    order.sort_by_cached_key(|&process| {
        std::cmp::Reverse(totals.iter().map(|totals| totals[process]).collect::<Vec<_>>())
    });
    let head = ["pid", "process"]
        .into_iter()
        .map(str::to_owned)
        .chain(recording.events.iter().map(|event| event.name.clone()));
    let row = |&index: &usize| {
        let process = &recording.processes[index];
        let values = recording.events.iter().zip(&totals).map(|(event, totals)| amount(totals[index], event.unit));
        [process.pid.to_string(), clipped(&process.name, 32)].into_iter().chain(values).collect()
    };
    let rows: Vec<Vec<_>> = [head.collect()].into_iter().chain(order.iter().take(PROCESSES_SHOWN).map(row)).collect();
    match order.len() {
        0 => String::new(),
        1..=PROCESSES_SHOWN => table(&rows, &[1]),
        all => format!("{}  and {} more; --json lists them all\n", table(&rows, &[1]), all - PROCESSES_SHOWN),
    }
}

pub fn json(recording: &Recording) -> Value {
    let event = |(event, index): (&crate::model::Event, u32)| {
        let totals = Totals::of(recording, index);
        json!({
            "name": event.name,
            "unit": event.unit,
            "total": (!event.never_ran()).then_some(totals.all.value),
            "samples": totals.all.count,
            "whole_share": totals.whole_share(),
            "lost": totals.lost,
            "parts": by_memory(recording, index).into_iter().collect::<BTreeMap<_, _>>(),
            "ran_share": event.ran_share.unwrap_or(1.0),
        })
    };
    let totals = process_totals(recording);
    let mut threads = vec![Vec::new(); recording.processes.len()];
    for task in &recording.tasks {
        let thread =
            || json!({"tid": task.tid, "name": task.thread_name, "cgroup": task.cgroup, "container": task.container});
        task.process.inspect(|&process| threads[process as usize].push(thread()));
    }
    let process = |(index, (process, threads)): (usize, (&crate::model::Process, _))| {
        let totals: BTreeMap<_, _> =
            recording.events.iter().zip(&totals).map(|(event, totals)| (&event.name, totals[index])).collect();
        json!({"pid": process.pid, "name": process.name, "totals": totals, "threads": threads})
    };
    let mark = |mark: &crate::model::Mark| json!({"name": mark.name, "time_ns": mark.time_ns, "pid": mark.process.map(|process| recording.processes[process as usize].pid)});
    json!({
        "run": recording.run,
        "events": recording.events.iter().zip(0..).map(event).collect::<Vec<_>>(),
        "cpi": cpi(recording),
        "processes": recording.processes.iter().zip(threads).enumerate().map(process).collect::<Vec<_>>(),
        "modules": recording.modules,
        "marks": recording.marks.iter().map(mark).collect::<Vec<_>>(),
        "breaks": recording.breaks,
        "rates": recording.rates.iter().map(|(time_ns, hz, halvings)| json!({"time_ns": time_ns, "frequency_hz": hz, "halvings": halvings})).collect::<Vec<_>>(),
        "losses": recording.losses,
        "notes": recording.notes,
    })
}
