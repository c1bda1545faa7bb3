//! The environment variables that make Node and Java write perf maps and keep frame pointers.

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

/// The first option lets a JVM start even if it is too old for one of the others. With its attach
/// listener running from the start, it needs no signal.
const JAVA: &str = "-XX:+IgnoreUnrecognizedVMOptions -XX:+UnlockDiagnosticVMOptions \
    -XX:+PreserveFramePointer -XX:+DumpPerfMapAtExit -XX:+StartAttachListener";

/// `present` returns a variable's current value. The user's own options come last, and so win.
pub fn variables(present: impl Fn(&'static str) -> Option<OsString>) -> Vec<Variable> {
    let own = present("NODE_OPTIONS").unwrap_or_default();
    let wants_whole_map = own.to_string_lossy().split(' ').any(|it| it == NODE_WHOLE_MAP);
    let node = if wants_whole_map { NODE_BESIDE_WHOLE_MAP } else { NODE };
    let with_ours = |(name, ours): (&'static str, &str)| {
        let mut value = OsString::from(ours);
        if let Some(own) = present(name) {
            value.push(" ");
            value.push(own);
        }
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
