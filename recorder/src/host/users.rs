//! Looks up users and groups, and acts as a user. libc's lookup loads NSS plug-ins, which a static
//! binary cannot do safely, so `getent` and `id` are run instead.

use std::io;
use std::process::{Command, Stdio};

use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::privileges;

pub fn user_id(name: &str) -> Option<u32> {
    id_in("passwd", name)
}

pub fn group_id(name: &str) -> Option<u32> {
    id_in("group", name)
}

/// Looks in the database's file under /etc, then reads `name` as a number, and then asks the
/// system's name service.
fn id_in(database: &str, name: &str) -> Option<u32> {
    let local = std::fs::read(format!("/etc/{database}")).unwrap_or_default();
    find(&local, |known| known == name)
        .or_else(|| name.parse().ok())
        .or_else(|| find(&output_of("getent", [database, "--", name]), |_| true))
}

fn find(entries: &[u8], is_wanted: impl Fn(&str) -> bool) -> Option<u32> {
    String::from_utf8_lossy(entries).lines().find_map(|entry| {
        let mut fields = entry.split(':');
        fields.next().filter(|name| is_wanted(name)).and(fields.nth(1))?.parse().ok()
    })
}

/// The groups that the user would get by logging in. Empty for a user without an account.
pub fn groups_of(user: u32) -> Vec<u32> {
    let listing = output_of("id", ["-G", "--", &user.to_string()]);
    String::from_utf8_lossy(&listing).split_whitespace().flat_map(str::parse).collect()
}

fn output_of(program: &str, arguments: [&str; 3]) -> Vec<u8> {
    let mut command = Command::new(program);
    // The recorder may have capabilities, so the user's own PATH is not searched.
    command.env("PATH", "/usr/bin:/bin").args(arguments).stderr(Stdio::null());
    command.output().map_or(Vec::new(), |output| output.stdout)
}

/// The user who started the recorder through sudo.
pub fn sudo_user() -> Option<u32> {
    std::env::var("SUDO_UID").ok()?.parse().ok()
}

pub fn sudo_group() -> Option<u32> {
    std::env::var("SUDO_GID").ok()?.parse().ok()
}

/// Whether a user is root, the recorder's own, or the one who ran sudo.
pub fn is_trusted(user: u32) -> bool {
    user == 0 || user == geteuid().as_raw() || Some(user) == sudo_user()
}

/// What the kernel checks a file's permissions against.
#[derive(Clone, Debug)]
pub struct Credentials {
    pub user: u32,
    pub group: u32,
    pub supplementary_groups: Vec<u32>,
}

impl Credentials {
    /// Runs `work` on a thread that has these credentials and no capability, so that the kernel
    /// refuses it whatever it would refuse that user. Only root can act as someone else.
    pub fn act<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let run = || {
            if geteuid().as_raw() != self.user {
                let groups = self.supplementary_groups.iter().map(|&id| Gid::from_raw(id));
                set_thread_groups(&Vec::from_iter(groups))?;
                // The real and saved ids stay ours, so that user cannot signal the thread.
                set_thread_res_gid(None, Gid::from_raw(self.group), None)?;
                set_thread_res_uid(None, Uid::from_raw(self.user), None)?;
            }
            privileges::drop_all_granted()?;
            work()
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, run)?;
            thread.join().map_err(|_| io::Error::other("the thread panicked"))?
        })
    }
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
        assert_eq!(["root", "54321", "-x"].map(user_id), [Some(0), Some(54321), None]);
        assert_eq!(["root", "54322", "-x"].map(group_id), [Some(0), Some(54322), None]);
    }

    #[test]
    fn only_a_user_with_an_account_has_groups() {
        assert!(groups_of(0).contains(&0) && groups_of(54321).is_empty());
    }
}
