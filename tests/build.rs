//! Compiles the workloads ahead of the tests, which run as root and in a VM without a compiler.

use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=workloads");
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let compiler = match env::var("CARGO_CFG_TARGET_ARCH").expect("cargo names the target") {
        architecture if architecture == env::consts::ARCH => "cc".into(),
        architecture => format!("{architecture}-linux-gnu-gcc"),
    };
    for entry in fs::read_dir("workloads")? {
        let source = entry?.path();
        if source.extension().is_some_and(|extension| extension == "h") {
            continue;
        }
        let name = source.file_stem().unwrap_or_default();
        let mut cc = Command::new(&compiler);
        cc.args(["-O1", "-g", "-Wall", "-fno-omit-frame-pointer", "-pthread", "-Wl,--build-id"]);
        if name.to_string_lossy().starts_with("lib") {
            cc.args(["-shared", "-fPIC"]);
        }
        if name.to_string_lossy().ends_with("_no_pie") {
            cc.args(["-fno-pie", "-no-pie"]);
        }
        let status = cc.arg(&source).arg("-o").arg(Path::new(&out).join(name)).status()?;
        assert!(status.success(), "cannot compile {}", source.display());
    }
    Ok(())
}
