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

/// A fresh [`sandbox::Sandbox`], with a [`turn::Isolation`] that is `Exclusive` by default. Without
/// root, skips the test.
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
