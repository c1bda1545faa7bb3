//! The options that make a runtime describe its code and keep frame pointers.

use std::ffi::OsString;

pub type Variable = (&'static str, OsString);

const OPTIONS: [(&str, &str); 2] = [
    // The second gives each interpreted function a frame of its own. Node's jitdump is of no use
    // here: it is written in blocks of megabytes, and a signal loses the last.
    ("NODE_OPTIONS", "--perf-basic-prof --interpreted-frames-native-stack"),
    // A JVM that is too old for one must still start. With its listener, it needs no signal.
    (
        "JAVA_TOOL_OPTIONS",
        "-XX:+IgnoreUnrecognizedVMOptions -XX:+UnlockDiagnosticVMOptions -XX:+PreserveFramePointer \
         -XX:+DumpPerfMapAtExit -XX:+StartAttachListener",
    ),
];

/// The user's own options come last, and so win.
pub fn variables(present: impl Fn(&'static str) -> Option<OsString>) -> Vec<Variable> {
    let with_ours = |(name, ours): (&'static str, &str)| {
        let mut value = OsString::from(ours);
        value.extend(present(name).into_iter().flat_map(|own| [" ".into(), own]));
        (name, value)
    };
    OPTIONS.map(with_ours).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_options_are_kept_and_come_last() {
        let found = variables(|name| (name == "NODE_OPTIONS").then(|| "--no-warnings".into()));
        assert_eq!(found[0].1, format!("{} --no-warnings", OPTIONS[0].1).as_str());
        assert_eq!(found[1].1, OPTIONS[1].1);
    }
}
