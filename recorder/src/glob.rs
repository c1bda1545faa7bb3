//! Shell-style patterns: `*`, `?` and `[a-z]`, with a backslash to escape them.

use glob::Pattern;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob(Pattern);

impl Glob {
    pub fn new(text: &str) -> Result<Self, &'static str> {
        let mut pattern = String::new();
        let mut chars = text.chars();
        while let Some(c) = chars.next() {
            match c {
                '\\' => pattern += &Pattern::escape(&chars.next().unwrap_or(c).to_string()),
                // To the `glob` crate, `**` would mean any number of directories.
                '*' if pattern.ends_with('*') => {}
                '^' if pattern.ends_with('[') => pattern.push('!'),
                _ => pattern.push(c),
            }
        }
        Pattern::new(&pattern).map(Self).map_err(
            |_| "this pattern has a `[` that is never closed; write `\\[` for the character itself",
        )
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        self.0.matches(&String::from_utf8_lossy(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_cross_slashes_and_can_be_escaped() {
        let matches = |pattern, name: &str| Glob::new(pattern).unwrap().matches(name.as_bytes());
        assert!(matches("/usr/**ssl.so.?", "/usr/lib/libssl.so.3") && matches("w[^a-c]", "wd"));
        assert!(matches(r"f(char\*)", "f(char*)") && !matches(r"f(char\*)", "f(char)"));
        assert!(Glob::new("[kernel*").is_err());
    }
}
