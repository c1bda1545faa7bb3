//! The options that make a runtime describe its code and keep frame pointers.

use std::ffi::OsString;

pub type Variable = (&'static str, OsString);

/// The second gives each interpreted function a frame of its own. Node's jitdump is of no use here:
/// it is written in blocks of megabytes, and a signal loses the last.
const NODE: &str = "--perf-basic-prof-only-functions --interpreted-frames-native-stack";
/// This names regular expressions too. But V8 then starts a log in the working folder, and prints
/// it on standard output if it cannot. From Node 24 on it does so either way.
const NODE_WHOLE_MAP: &str = "--perf-basic-prof";
const NODE_BESIDE_WHOLE_MAP: &str = "--interpreted-frames-native-stack";

/// A JVM that is too old for one must still start. With its listener, it needs no signal.
const JAVA: &str = "-XX:+IgnoreUnrecognizedVMOptions -XX:+UnlockDiagnosticVMOptions \
    -XX:+PreserveFramePointer -XX:+DumpPerfMapAtExit -XX:+StartAttachListener";

/// The user's own options come last, and so win.
pub fn variables(present: impl Fn(&'static str) -> Option<OsString>) -> Vec<Variable> {
    let own = present("NODE_OPTIONS").unwrap_or_default();
    let wants_whole_map = own.to_string_lossy().split(' ').any(|it| it == NODE_WHOLE_MAP);
    let node = if wants_whole_map { NODE_BESIDE_WHOLE_MAP } else { NODE };
    let with_ours = |(name, ours): (&'static str, &str)| {
        let mut value = OsString::from(ours);
        value.extend(present(name).into_iter().flat_map(|own| [" ".into(), own]));
        (name, value)
    };
    [("NODE_OPTIONS", node), ("JAVA_TOOL_OPTIONS", JAVA)].map(with_ours).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_options_are_kept_and_come_last() {
        let with = |own: &str| variables(|name| (name == "NODE_OPTIONS").then(|| own.into()));
        assert_eq!(with("--no-warnings")[0].1, format!("{NODE} --no-warnings").as_str());
        assert_eq!(with("--no-warnings")[1].1, JAVA);
        let whole = "--interpreted-frames-native-stack --perf-basic-prof";
        assert_eq!(with("--perf-basic-prof")[0].1, whole);
    }
}
