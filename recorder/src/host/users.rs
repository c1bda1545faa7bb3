//! Users by name. libc's lookup loads plug-ins, which a static binary cannot do safely.

use std::process::{Command, Stdio};

/// By /etc/passwd, or else by whatever directory the system uses.
pub fn id_of(name: &str) -> Option<u32> {
    let ask_system = || {
        let mut getent = Command::new("getent");
        // The recorder may have capabilities, so the user's own PATH is not searched.
        getent.env("PATH", "/usr/bin:/bin").args(["passwd", "--", name]).stderr(Stdio::null());
        find(&getent.output().ok()?.stdout, |_| true)
    };
    let local = std::fs::read("/etc/passwd").unwrap_or_default();
    find(&local, |known| known == name).or_else(|| name.parse().ok()).or_else(ask_system)
}

fn find(entries: &[u8], is_wanted: impl Fn(&str) -> bool) -> Option<u32> {
    String::from_utf8_lossy(entries).lines().find_map(|entry| {
        let mut fields = entry.split(':');
        fields.next().filter(|name| is_wanted(name)).and(fields.nth(1))?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_whole_and_numbers_stand_for_themselves() {
        let entries = b"# note\nwww-data:x:33:34::/:\nwww:x:7:8:\xff:/:\n+:::\n";
        assert_eq!(
            ["www", "ww", "+"].map(|name| find(entries, |it| it == name)),
            [Some(7), None, None]
        );
        assert_eq!(["root", "54321", "-x"].map(id_of), [Some(0), Some(54321), None]);
    }
}
