//! Demangles Rust and C++ symbol names.

use std::borrow::Cow;

use cpp_demangle::{DemangleOptions, Symbol};

/// Substitutions can make a short mangled name expand without bound.
const MAX_DEMANGLED_BYTES: usize = 64 << 10;

/// A string that fails writes once it is longer than [`MAX_DEMANGLED_BYTES`].
struct Bounded(String);

impl std::fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_DEMANGLED_BYTES { Err(std::fmt::Error) } else { Ok(()) }
    }
}

/// Returns the name unchanged if it is not mangled, or cannot be demangled.
pub fn demangle(name: &[u8]) -> Cow<'_, [u8]> {
    if !name.starts_with(b"_Z") && !name.starts_with(b"_R") {
        return name.into();
    }
    let (mangled, suffix) = name.strip_suffix(b"@plt").map_or((name, ""), |stub| (stub, "@plt"));
    let demangled = str::from_utf8(mangled)
        .ok()
        .and_then(|text| rust(text).or_else(|| cpp(text, &DemangleOptions::new())));
    demangled.map_or(name.into(), |text| (text + suffix).into_bytes().into())
}

/// Demangles a C++ name without its parameters and return type. `None` for any other name.
pub(super) fn without_signature(name: &[u8]) -> Option<String> {
    let options = DemangleOptions::new().no_params().no_return_type();
    let text =
        str::from_utf8(name).ok().filter(|text| text.starts_with("_Z") && rust(text).is_none())?;
    cpp(text, &options)
}

fn rust(name: &str) -> Option<String> {
    // Legacy Rust names are valid C++ names too. Only Rust's have a hash, which starts with `17h`.
    let parsed = rustc_demangle::try_demangle(name).ok()?;
    let has_hash = name.contains("17h");
    let mut out = Bounded(String::new());
    std::fmt::Write::write_fmt(&mut out, format_args!("{parsed:#}")).ok()?;
    (has_hash || name.starts_with("_R")).then_some(out.0)
}

fn cpp(name: &str, options: &DemangleOptions) -> Option<String> {
    let mut out = Bounded(String::new());
    Symbol::new(name).ok()?.structured_demangle(&mut out, options).ok()?;
    Some(with_literal_suffixes(&out.0))
}

/// Writes `(unsigned int)1` as `1u`, as the GNU tools do.
fn with_literal_suffixes(name: &str) -> String {
    const CASTS: [(&str, &str); 5] = [
        ("(unsigned int)", "u"),
        ("(long)", "l"),
        ("(unsigned long)", "ul"),
        ("(long long)", "ll"),
        ("(unsigned long long)", "ull"),
    ];
    let mut out = String::with_capacity(name.len());
    let mut rest = name;
    while let Some(open) = rest.find('(') {
        out += &rest[..open];
        let literal = CASTS.iter().find_map(|&(cast, suffix)| {
            let text = rest[open..].strip_prefix(cast)?;
            let after = text.trim_start_matches(|c: char| c == '-' || c.is_ascii_digit());
            (after.len() < text.len())
                .then_some(([&text[..text.len() - after.len()], suffix], after))
        });
        let (written, after) = literal.unwrap_or((["(", ""], &rest[open + 1..]));
        out.extend(written);
        rest = after;
    }
    out + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_rust_schemes_and_cpp_are_demangled() {
        let cases = [
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_RNvCs15kBYyAo9fc_7mycrate7example", "mycrate::example"),
            ("_ZN5space3fooEii", "space::foo(int, int)"),
            ("_Znwm@plt", "operator new(unsigned long)@plt"),
            ("_Z1fILj1ELm30ELln6ELs7EEvl", "void f<1u, 30ul, -6l, (short)7>(long)"),
            ("_Zzz", "_Zzz"),
            ("b", "b"),
        ];
        for (mangled, plain) in cases {
            assert_eq!(demangle(mangled.as_bytes()), plain.as_bytes());
        }
    }
}
