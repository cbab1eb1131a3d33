//! Bounds on the centre of noisy values, which hold however often they are looked at.
//!
//! Whoever bets, value after value, that the next lies above some level cannot expect to gain if the values are spread
//! symmetrically about that level. By Ville's inequality the stake then grows `1 / risk`-fold with a chance of at most
//! `risk`, ever. The difference within a pair whose order was drawn by lot is symmetric under any noise or drift.
//! (Waudby-Smith and Ramdas, "Estimating means of bounded random variables by betting", use the same argument.)

/// Each bet counts distances up to one of these, so that outliers weigh no more than that. The least sees only signs.
const REACHES: [f64; 6] = [0.0001, 0.0025, 0.01, 0.04, 0.16, 0.64];
/// The part of its stake that a bet risks each time, with its share of the first stake.
const STAKES: [(f64, f64); 3] = [(0.98, 0.5), (0.6, 0.25), (0.25, 0.25)];
/// No centre lies further out, since the values are logarithms of counts.
const FARTHEST: f64 = 50.0;
const BISECTIONS: usize = 26;

/// Whether the centre of the values lies above `level`. That is wrong with a chance of at most `risk`.
pub fn is_above(values: &[f64], level: f64, risk: f64) -> bool {
    let wealth = |reach: f64, (stake, share): (f64, f64)| {
        let growth: f64 = values.iter().map(|value| (stake * ((value - level) / reach).clamp(-1.0, 1.0)).ln_1p()).sum();
        growth.exp() * share / REACHES.len() as f64
    };
    REACHES.into_iter().flat_map(|reach| STAKES.map(|stake| wealth(reach, stake))).sum::<f64>() * risk >= 1.0
}

/// The highest level that the centre is known to lie above.
pub fn lower_bound(values: &[f64], risk: f64) -> f64 {
    if !is_above(values, -FARTHEST, risk) {
        return f64::NEG_INFINITY;
    }
    let halve = |(low, high): (f64, f64), _| {
        let middle = low.midpoint(high);
        if is_above(values, middle, risk) { (middle, high) } else { (low, middle) }
    };
    (0..BISECTIONS).fold((-FARTHEST, FARTHEST), halve).0
}

pub fn upper_bound(values: &[f64], risk: f64) -> f64 {
    -lower_bound(&values.iter().map(|value| -value).collect::<Vec<_>>(), risk)
}

/// The value that this share of them lies below, between two where need be. Not a number if there are none.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let at = share * (sorted.len().max(1) - 1) as f64;
    let value = |index: f64| sorted.get(index as usize).copied().unwrap_or(f64::NAN);
    value(at.floor()) + (value(at.ceil()) - value(at.floor())) * at.fract()
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

/// The width of their middle half.
pub fn spread(values: &[f64]) -> f64 {
    quantile(values, 0.75) - quantile(values, 0.25)
}
