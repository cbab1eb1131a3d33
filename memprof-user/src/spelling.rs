//! Suggestions for names that are mistyped.

/// A sentence to append, with a space before it; empty if none of `known` is near.
pub fn did_you_mean<S: AsRef<str>>(name: &str, known: impl IntoIterator<Item = S>) -> String {
    let distances = known.into_iter().map(|known| (strsim::damerau_levenshtein(name, known.as_ref()), known));
    let nearest = distances.min_by_key(|&(distance, _)| distance).filter(|&(distance, _)| distance <= 2);
    nearest.map(|(_, known)| format!(" Did you mean `{}`?", known.as_ref())).unwrap_or_default()
}
