//! Patterns for names, in which `*` is any text: `*.rotary_emb.inv_freq`, `lr_*`.

pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(head).and_then(|name| name.strip_suffix(tail));
    between
        .and_then(|name| middle.split('*').try_fold(name, |name, part| Some(name.split_once(part)?.1)))
        .is_some()
}

/// Whether one of several patterns, which white space separates, matches.
pub fn any_matches(patterns: &str, name: &str) -> bool {
    patterns.split_whitespace().any(|pattern| matches(pattern, name))
}

/// Tells the names that have these whole parts: `layers.1` is not in `layers.10`.
pub fn has_parts(parts: &str) -> impl Fn(&str) -> bool + use<> {
    let pattern = format!("*.{parts}.*");
    move |name| matches(&pattern, &format!(".{name}."))
}
