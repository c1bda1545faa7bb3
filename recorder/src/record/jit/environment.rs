//! The environment variable that makes Node write a perf map.

use std::ffi::OsString;

pub type Variable = (&'static str, OsString);

/// The second option gives each interpreted function its own native frame. Node's jitdump is not
/// used: it is written in blocks of megabytes, and a signal loses the last block.
const NODE: &str = "--perf-basic-prof-only-functions --interpreted-frames-native-stack";
/// This option also gives symbols for regular expressions. But V8 then starts a log in the working
/// directory, and prints it on standard output if it cannot. From Node 24 on it does so with either
/// option.
const NODE_WHOLE_MAP: &str = "--perf-basic-prof";
/// What is added if the user has already set [`NODE_WHOLE_MAP`].
const NODE_BESIDE_WHOLE_MAP: &str = "--interpreted-frames-native-stack";

/// The user's own options come last, and so win.
pub fn node_options(own: Option<OsString>) -> OsString {
    let wants_whole_map =
        own.iter().any(|own| own.to_string_lossy().split(' ').any(|it| it == NODE_WHOLE_MAP));
    let ours = if wants_whole_map { NODE_BESIDE_WHOLE_MAP } else { NODE };
    Vec::from_iter([ours.into()].into_iter().chain(own)).join(" ".as_ref())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_options_are_kept_and_come_last() {
        let with = |own: &str| node_options(Some(own.into()));
        assert_eq!(with("--no-warnings"), format!("{NODE} --no-warnings").as_str());
        assert_eq!(
            with("--perf-basic-prof"),
            "--interpreted-frames-native-stack --perf-basic-prof"
        );
    }
}
