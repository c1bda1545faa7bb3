//! The versions of perf and of Node that recorder is tested and measured against.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Result, ensure};

use crate::shell::{Run, cache_dir};
use crate::{conda, packages};

pub const PERF_6_1_VARIABLE: &str = "RECORDER_PERF_6_1";
pub const PERF_6_12_VARIABLE: &str = "RECORDER_PERF_6_12";

const BUILD_PACKAGES: &str = "linux-source-6.12 clang-19 llvm-19 make gcc flex bison pkg-config \
    xz-utils python3 libelf-dev libdw-dev libzstd-dev libtraceevent-dev libunwind-dev libcap-dev \
    libslang2-dev libnuma-dev liblzma-dev libcapstone-dev libiberty-dev";

const BUILD_OPTIONS: &str = "WERROR=0 BUILD_BPF_SKEL=1 NO_LIBPYTHON=1 NO_LIBPERL=1 NO_JEVENTS=1 \
    NO_JVMTI=1 NO_LIBLLVM=1 NO_SHELLCHECK=1 NO_LIBBABELTRACE=1 NO_LIBAUDIT=1 NO_LIBCRYPTO=1";

/// Debian 12's own perf, which has no BPF filter.
pub fn perf_6_1() -> Result<PathBuf> {
    if let Some(chosen) = env::var_os(PERF_6_1_VARIABLE) {
        return Ok(chosen.into());
    }
    let perf = packages::program("perf", "linux-perf")?;
    let version = Command::new(&perf).arg("version").read()?;
    ensure!(version.contains(" 6.1."), "found {version}: set {PERF_6_1_VARIABLE} to a perf 6.1");
    Ok(perf)
}

/// perf 6.12 with BPF filters, built from Debian's kernel source on first use.
pub fn perf_6_12() -> Result<PathBuf> {
    if let Some(chosen) = env::var_os(PERF_6_12_VARIABLE) {
        return Ok(chosen.into());
    }
    let cache = cache_dir("recorder-peers")?;
    let perf = cache.join("perf-6.12");
    // Run it to check: a cached perf can outlive the shared libraries that it was linked with.
    if !has_bpf_filters(&perf) {
        let scratch = tempfile::tempdir_in(&cache)?;
        fs::rename(build_perf_6_12(scratch.path())?, &perf)?;
    }
    Ok(perf)
}

/// Node 24, from conda-forge. Its V8 logs more than the V8 in Debian's Node does.
pub fn recent_node() -> Result<PathBuf> {
    let prefix = cache_dir("recorder-peers")?.join("node-24");
    let node = prefix.join("bin/node");
    if !node.exists() {
        conda::create(&prefix, &["nodejs=24"])?;
    }
    Ok(node)
}

fn build_perf_6_12(scratch: &Path) -> Result<PathBuf> {
    packages::install(&BUILD_PACKAGES.split_whitespace().collect::<Vec<_>>())?;
    eprintln!("xtask: building perf 6.12, once (about four minutes on two cores)");
    let source = "/usr/src/linux-source-6.12.tar.xz";
    Command::new("tar").args(["-xf", source]).current_dir(scratch).run()?;
    let out = scratch.join("out");
    fs::create_dir(&out)?;
    Command::new("make")
        .current_dir(scratch.join("linux-source-6.12/tools/perf"))
        .env("PATH", format!("/usr/lib/llvm-19/bin:{}", env::var("PATH")?))
        .arg(format!("-sj{}", thread::available_parallelism()?))
        .arg(format!("O={}", out.display()))
        .args(BUILD_OPTIONS.split_whitespace())
        .arg("perf")
        .run()?;
    let perf = out.join("perf");
    ensure!(has_bpf_filters(&perf), "perf 6.12 was built without BPF skeletons");
    Ok(perf)
}

fn has_bpf_filters(perf: &Path) -> bool {
    let options = Command::new(perf).args(["version", "--build-options"]).read();
    options.is_ok_and(|options| options.contains("bpf_skeletons: [ on"))
}
