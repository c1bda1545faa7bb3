//! A filter never drops a sample that it could not decide, and such samples are counted.

mod causes;
mod injection;
mod late_calls;
mod reclaiming;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use recorder_tests::process::{Outcome, Running, Signal};
use recorder_tests::sandbox::Sandbox;

/// Flags that sample each fault that the arguments of `two_sides` ask for. Tests append a filter on
/// a name.
const EVERY_FAULT: &str =
    "-e page-faults/period=1/ --filter 'addr in 0x200000000000..0x300000000000'";

/// Writes a copy of `two_sides`, of the same size and layout. `is_swapped` swaps the names of its
/// two functions. `build_id` is the first byte of its build id, and 0 removes the build id.
fn write_build(sandbox: &Sandbox, name: &str, is_swapped: bool, build_id: u8) {
    const BUILD_ID_NOTE: &[u8] = b"\x04\0\0\0\x14\0\0\0\x03\0\0\0GNU\0";
    let mut bytes = fs::read(sandbox.path("bin/two_sides")).unwrap();
    for at in 0..bytes.len() {
        if bytes[at..].starts_with(BUILD_ID_NOTE) {
            bytes[at + if build_id == 0 { 8 } else { BUILD_ID_NOTE.len() }] = build_id;
        } else if is_swapped && bytes[at..].starts_with(b"side_") && b"ab".contains(&bytes[at + 5])
        {
            bytes[at + 5] ^= b'a' ^ b'b';
        }
    }
    fs::write(sandbox.path(name), bytes).unwrap();
    fs::set_permissions(sandbox.path(name), fs::Permissions::from_mode(0o755)).unwrap();
}

/// A recording of a shell, which runs one command line at a time.
struct Shell(Running);

impl Shell {
    fn record(sandbox: &Sandbox, flags: &str) -> Self {
        let mut shell = Self(sandbox.spawn(&format!("recorder record {flags} -- sh -e")));
        shell.run("true");
        shell
    }

    #[track_caller]
    fn run(&mut self, line: &str) {
        self.0.send(&format!("{line}\necho"));
        self.0.read_line();
    }

    /// Runs a command line while recorder is stopped, so that it sees the records only afterwards.
    #[track_caller]
    fn run_while_stopped(&mut self, line: &str) {
        self.0.signal(Signal::STOP);
        self.0.wait_for_state('T');
        self.run(line);
        self.0.signal(Signal::CONT);
    }

    #[track_caller]
    fn finish(self) -> Outcome {
        self.0.finish().succeeds()
    }
}
