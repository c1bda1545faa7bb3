//! Support for the end-to-end tests, which drive the built binary with shell command lines.
//!
//! Nothing here shares code with recorder, so a bug in recorder cannot hide itself from the tests.

#![expect(missing_docs, reason = "test support, documented where a name does not say it all")]

pub mod agent;
pub mod browser;
pub mod cgroup;
pub mod docs;
pub mod faults;
pub mod host;
mod page;
pub mod perf_data;
pub mod pprof;
pub mod process;
pub mod sandbox;
pub mod servers;
pub mod stats;
pub mod turn;

/// Creates a [`sandbox::Sandbox`] with the given [`turn::Isolation`], by default `Exclusive`. Skips
/// the test if it is not running as root.
#[macro_export]
macro_rules! sandbox {
    () => {
        $crate::sandbox!(Exclusive)
    };
    ($isolation:ident) => {{
        if !$crate::host::is_root() {
            return $crate::host::skip("needs root: run `cargo xtask test`");
        }
        $crate::sandbox::Sandbox::create($crate::turn::Isolation::$isolation)
    }};
}
