//! The measurements behind `cargo xtask bench`. Each prints a Markdown table.

mod agent;
mod cost;
mod gate;
mod load;
mod measure;
mod perf;
mod pyroscope;
mod readers;
mod stacks;

const BENCHMARKS: &[(&str, fn())] = &[
    ("stacks", stacks::whole),
    ("leaves", stacks::leaves),
    ("attach", cost::attach),
    ("start", cost::start),
    ("slowdown", cost::slowdown),
    ("sample", cost::sample),
    ("flood", load::flood),
    ("scaling", load::scaling),
    ("py-spy", stacks::python),
    ("readers", readers::readers),
    ("page", readers::page),
    ("gate", gate::trials),
    ("gate-smallest", gate::smallest),
    ("agent", agent::cost),
    ("agent-variants", agent::variants),
    ("agent-slowdown", load::under_the_agent),
    ("agent-leak", agent::leak),
    ("agent-soak", agent::soak),
];

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    if let [verb, url] = &wanted[..]
        && verb == "--pyroscope"
    {
        return pyroscope::check(url.trim_end_matches('/'));
    }
    let names: Vec<_> = BENCHMARKS.iter().map(|&(name, _)| name).collect();
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("there is no benchmark `{unknown}`; choose among {}", names.join(", "));
        std::process::exit(2);
    }
    for (name, run) in
        BENCHMARKS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|other| other == name))
    {
        println!("\n## {name}\n");
        run();
    }
}
