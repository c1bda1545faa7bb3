//! `cargo xtask build-sampler`: rebuilds the committed builds of the library that samples allocations.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::build_ebpf::{Args, cargo_with_library_source, pinned_sysroot, remapped_paths};
use crate::shell::{Run, target_dir};
use crate::statics::Architecture;

/// The library links to no C library, and so works with any that the program has.
const FLAGS: [&str; 11] = [
    "-Zlocation-detail=none",
    "-Ztls-model=initial-exec",
    "-Zmerge-functions=disabled",
    "-Cforce-unwind-tables",
    "-Cforce-frame-pointers",
    "-Clinker-flavor=ld.lld",
    "-Clink-arg=--build-id=sha1",
    "-Clink-arg=--soname=librecorder-sampler.so",
    // With a second writable segment, the kernel could increment the semaphores in the wrong one.
    "-Clink-arg=-znorelro",
    "-Clink-arg=--no-as-needed",
    "-Clink-arg=--hash-style=both",
];

pub fn run(args: &Args) -> Result<()> {
    let host = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let linker = pinned_sysroot()?.join(format!("lib/rustlib/{host}/bin/rust-lld"));
    for architecture in Architecture::ALL {
        let triple = format!("{}-unknown-linux-gnu", architecture.name());
        let mut flags = Vec::from(FLAGS.map(String::from));
        flags.push(format!("-Clinker={}", linker.display()));
        flags.push(format!("-Clink-arg={}", empty_libdl(&linker, architecture)?.display()));
        flags.extend(remapped_paths()?);
        let cargo = |verb| {
            let mut command = cargo_with_library_source()?;
            command
                .args([verb, "--locked", "--package=recorder-sampler", "--features=preload"])
                .args(["--profile=sampler", "-Zbuild-std=core", "--target", &triple])
                .env("CARGO_INCREMENTAL", "0")
                .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
            anyhow::Ok(command)
        };
        cargo("build")?.run()?;
        if args.check {
            cargo("clippy")?.args(["--", "-D", "warnings"]).run()?;
        }
        let built = fs::read(target_dir().join(&triple).join("sampler/librecorder_sampler.so"))?;
        let committed = format!("recorder/sampler/{}.so", architecture.name());
        args.commit(&committed, &built, "build-sampler")?;
    }
    Ok(())
}

/// Before glibc 2.34, `dlsym` is in a library of its own. Linking to an empty one of that name makes
/// the sampler depend on it.
fn empty_libdl(linker: &Path, architecture: Architecture) -> Result<PathBuf> {
    let emulation = match architecture {
        Architecture::X86_64 => "elf_x86_64",
        Architecture::Aarch64 => "aarch64linux",
    };
    fs::create_dir_all(target_dir())?;
    let path = target_dir().join(format!("libdl-{}.so", architecture.name()));
    Command::new(linker)
        .args(["-flavor", "gnu", "-m", emulation, "-shared", "--soname=libdl.so.2"])
        .args(["-b", "binary", "/dev/null", "-o"])
        .arg(&path)
        .run()?;
    Ok(path)
}
