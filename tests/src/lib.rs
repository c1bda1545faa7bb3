//! Support for the end-to-end tests, which drive the built binary with shell command lines.
//!
//! Nothing here shares code with recorder, so that its mistakes cannot cancel out.

#![expect(missing_docs, reason = "test support, documented where a name does not say it all")]

pub mod agent;
pub mod browser;
pub mod cgroup;
pub mod docs;
pub mod faults;
pub mod host;
pub mod perf_data;
pub mod pprof;
pub mod process;
pub mod sandbox;
pub mod servers;
pub mod stats;
pub mod turn;

/// A fresh [`sandbox::Sandbox`]. Without root, skips the test. With `alone`, no other test runs
/// beside it.
#[macro_export]
macro_rules! sandbox {
    () => {{
        if !$crate::host::is_root() {
            return $crate::host::skip("needs root: run `cargo xtask test`");
        }
        $crate::sandbox::Sandbox::create()
    }};
    (alone) => {{
        if !$crate::host::is_root() {
            return $crate::host::skip("needs root: run `cargo xtask test`");
        }
        $crate::sandbox::Sandbox::create_alone()
    }};
}
