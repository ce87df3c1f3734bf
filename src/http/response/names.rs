//! The names of limits, which must differ within a response.

use http::HeaderValue;

/// `name` with the lowest number that sets it apart from those `taken`, if it needs one. The
/// RateLimit draft compares names without case.
pub(in crate::http) fn unused_name(name: &str, taken: &[impl AsRef<str>]) -> Option<String> {
    let is_taken = |name: &str| taken.iter().any(|it| it.as_ref().eq_ignore_ascii_case(name));
    is_taken(name).then_some(())?;
    (2..).map(|number| format!("{name}-{number}")).find(|numbered| !is_taken(numbered))
}

/// Renames the members of `fields` that have the name of one in an inner layer's lines.
#[cold]
pub(super) fn deduplicate<'a>(
    mut fields: [&mut HeaderValue; 2],
    inner: impl Iterator<Item = &'a HeaderValue>,
) {
    let inner: Vec<_> = inner.filter_map(|line| line.to_str().ok()).flat_map(names).collect();
    for field in &mut fields {
        let Ok(text) = field.to_str() else { continue };
        let mut taken: Vec<String> =
            inner.iter().copied().chain(names(text)).map(Into::into).collect();
        let (mut renamed, mut copied_until) = (String::new(), 0);
        for name in names(text).filter(|name| inner.iter().any(|it| it.eq_ignore_ascii_case(name)))
        {
            let start = name.as_ptr().addr() - text.as_ptr().addr();
            let unused = unused_name(name, &taken).unwrap_or_default();
            renamed.extend([&text[copied_until..start], &unused]);
            copied_until = start + name.len();
            taken.push(unused);
        }
        if copied_until > 0 {
            renamed.push_str(&text[copied_until..]);
            **field = renamed.try_into().expect("a number keeps a value valid");
        }
    }
}

/// The quoted strings that open a list's members, with their escapes left in.
fn names(list: &str) -> impl Iterator<Item = &str> {
    let mut rest = list;
    std::iter::from_fn(move || {
        loop {
            let (before, quoted) = rest.split_once('"')?;
            let mut is_escaped = false;
            let end = quoted.find(|letter| {
                let is_end = letter == '"' && !is_escaped;
                is_escaped = letter == '\\' && !is_escaped;
                is_end
            })?;
            rest = &quoted[end + 1..];
            if !before.ends_with('=') {
                return Some(&quoted[..end]);
            }
        }
    })
}
