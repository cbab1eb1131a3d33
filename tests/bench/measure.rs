//! Repeats measurements, and prints them.

use memprof_tests::Output;

pub fn header(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

pub fn row(cells: &[String]) {
    println!("| {} |", cells.join(" | "));
}

/// Runs each contestant once in every round, starting with another each time. Returns each one's results.
pub fn interleaved<T>(rounds: usize, contestants: usize, mut run: impl FnMut(usize) -> T) -> Vec<Vec<T>> {
    let mut results: Vec<Vec<T>> = (0..contestants).map(|_| Vec::new()).collect();
    for turn in 0..rounds * contestants {
        let contestant = (turn + turn / contestants) % contestants;
        results[contestant].push(run(contestant));
    }
    results
}

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let values = sorted(values);
    values[values.len() / 2].midpoint(values[(values.len() - 1) / 2])
}

/// The median, between the order statistics that hold it 95 times in 100.
pub fn median_with_interval(values: impl IntoIterator<Item = f64>) -> [f64; 3] {
    let values = sorted(values);
    let outside = (values.len() as f64 / 2.0 - 0.98 * (values.len() as f64).sqrt()) as usize;
    [values[outside - 1], median(values.clone()), values[values.len() - outside]]
}

/// The median of the ratios within each round, with the middle half of them.
pub fn ratio(of: &[f64], to: &[f64]) -> String {
    let ratios = sorted(of.iter().zip(to).map(|(a, b)| a / b));
    let (low, high) = (ratios[ratios.len() / 4], ratios[ratios.len() - 1 - ratios.len() / 4]);
    format!("{:.3}x ({low:.3} to {high:.3})", median(ratios))
}

/// What `lifecycle repeat 1 COMMAND` says that the command cost, with its children.
#[derive(Clone, Copy)]
pub struct Cost {
    pub cpu_seconds: f64,
    pub peak_megabytes: f64,
}

impl From<&Output> for Cost {
    fn from(output: &Output) -> Self {
        Self { cpu_seconds: output.fact("cpu"), peak_megabytes: output.fact("peak") / 1e6 }
    }
}
