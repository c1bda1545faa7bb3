//! `cargo xtask build-ebpf`: provisions the eBPF toolchain and rebuilds the committed objects.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use object::build::elf::{Builder, SectionData};
use object::elf::SHT_STRTAB;

use crate::shell::{Run, cache_dir, find_program, target_dir, workspace};
use crate::unset_registers;

/// The objects are reproducible only with these versions.
const RUST_VERSION: &str = "1.95.0";
const LINKER_VERSION: &str = "0.13.0";
const LINKER_FEATURE: &str = "llvm-22";

const TARGET: &str = "bpfel-unknown-none";
/// The path of each object, and the cargo features that it is built with.
const OBJECTS: [(&str, &str); 6] = [
    ("recorder/src/bpf/recorder.bpf.o", ""),
    ("recorder/src/bpf/portable.bpf.o", "portable"),
    ("recorder/src/bpf/waits.bpf.o", "waits"),
    ("recorder/src/bpf/portable-waits.bpf.o", "portable,waits"),
    ("recorder/src/bpf/probes.bpf.o", "probes"),
    ("recorder/src/bpf/portable-probes.bpf.o", "portable,probes"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Change nothing: run clippy on the crate, and fail unless the committed files match their source
    #[arg(long)]
    pub check: bool,
}

impl Args {
    /// Writes a file that `verb` has built into the workspace, or checks that it is there.
    pub fn commit(&self, path: &str, built: &[u8], verb: &str) -> Result<()> {
        let committed = workspace().join(path);
        if self.check {
            ensure!(
                fs::read(committed)? == built,
                "{path} does not match its source: run `cargo xtask {verb}` and commit it"
            );
            println!("{path} matches its source");
        } else {
            fs::write(committed, built)?;
            println!("wrote {path} ({} bytes)", built.len());
        }
        Ok(())
    }
}

pub fn run(args: &Args) -> Result<()> {
    let toolchain = Toolchain::provision()?;
    for (object, features) in OBJECTS {
        toolchain.cargo("build")?.args(["--features", features]).run()?;
        let built = stripped(&fs::read(target_dir().join(TARGET).join("ebpf/recorder-ebpf"))?)?;
        unset_registers::check(&built)
            .with_context(|| format!("a verifier could refuse {object}"))?;
        if args.check {
            let lints = ["--features", features, "--", "-D", "warnings"];
            toolchain.cargo("clippy")?.args(lints).run()?;
        }
        args.commit(object, &built, "build-ebpf")?;
    }
    Ok(())
}

/// Strips all debug information except the BTF types of functions, which the kernel needs.
fn stripped(object: &[u8]) -> Result<Vec<u8>> {
    let mut builder = Builder::read(object)?;
    for section in &mut builder.sections {
        let name = section.name.strip_prefix(b".rel").unwrap_or(&section.name);
        section.delete = name.starts_with(b".debug") || section.name.starts_with(b".rel.BTF");
        if let (b".BTF.ext", SectionData::Data(bytes)) = (&section.name[..], &mut section.data) {
            *bytes =
                without_line_numbers(bytes).context("the object's .BTF.ext is malformed")?.into();
        }
    }
    // LLVM puts section names in the symbols' string table, but the builder needs a separate one.
    let names = builder.sections.add();
    (names.name, names.sh_type, names.data) =
        (".shstrtab".into(), SHT_STRTAB, SectionData::SectionString);
    builder.delete_orphans();
    let mut bytes = Vec::new();
    builder.write(&mut bytes)?;
    Ok(bytes)
}

/// Cuts `.BTF.ext` down to its function info. The header holds its own length, and then the offset
/// and length of each subsection. The function info comes first.
fn without_line_numbers(extension: &[u8]) -> Option<Vec<u8>> {
    let word = |index: usize| extension.as_chunks().0.get(index).copied().map(u32::from_le_bytes);
    let (header_len, functions_end) = (word(1)? as usize, word(2)? + word(3)?);
    let mut bytes = extension.get(..header_len + functions_end as usize)?.to_vec();
    for part in bytes.get_mut(16..header_len)?.as_chunks_mut().0 {
        *part = u64::from(functions_end).to_le_bytes();
    }
    Some(bytes)
}

struct Toolchain {
    linker: PathBuf,
}

impl Toolchain {
    fn provision() -> Result<Self> {
        Ok(Self { linker: linker(&pinned_sysroot()?, &cache()?)? })
    }

    fn cargo(&self, verb: &str) -> Result<Command> {
        let mut command = cargo_with_library_source()?;
        command
            .args([verb, "--locked", "--package", "recorder-ebpf", "--profile", "ebpf"])
            .args(["--target", TARGET, "-Zbuild-std=core"])
            .env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", &self.linker)
            // aya-ebpf asks for a host architecture; the programs use nothing that depends on it.
            .env("AYA_BPF_TARGET_ARCH", "x86_64")
            // An incremental build generates different code.
            .env("CARGO_INCREMENTAL", "0")
            .env("CARGO_ENCODED_RUSTFLAGS", Self::flags()?.join("\x1f"));
        Ok(command)
    }

    /// Returns the rustc flags. Global functions need BTF, which is generated from debug
    /// information.
    fn flags() -> Result<Vec<String>> {
        // Without the last flag, copying or clearing a few words calls a byte-by-byte function.
        let flags = [
            "-Zlocation-detail=none",
            "-Cdebuginfo=2",
            "-Clink-arg=--btf",
            "-Clink-arg=--disable-expand-memcpy-in-order",
        ];
        Ok(flags.into_iter().map(String::from).chain(remapped_paths()?).collect())
    }
}

/// The rustc flags that keep local paths out of a build, so that it is reproducible.
pub fn remapped_paths() -> Result<Vec<String>> {
    let home = env::home_dir().unwrap_or_default();
    let cargo_home = env::var_os("CARGO_HOME").map_or(home.join(".cargo"), PathBuf::from);
    let registries = fs::read_dir(cargo_home.join("registry/src")).into_iter().flatten().flatten();
    let roots = [workspace().into(), library_source(&pinned_sysroot()?)?]
        .into_iter()
        .chain(registries.map(|entry| entry.path()));
    Ok(roots
        .map(|root: PathBuf| format!("--remap-path-prefix={}=/source", root.display()))
        .collect())
}

fn cache() -> Result<PathBuf> {
    cache_dir(&format!("recorder-ebpf-{RUST_VERSION}"))
}

/// Returns a cargo command that can build the standard library, for a target that has none
/// installed.
pub fn cargo_with_library_source() -> Result<Command> {
    let sysroot = pinned_sysroot()?;
    let mut command = pinned_cargo(&sysroot)?;
    command
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library_source(&sysroot)?);
    Ok(command)
}

fn pinned_cargo(sysroot: &Path) -> Result<Command> {
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path = [sysroot.join("bin")].into_iter().chain(env::split_paths(&inherited));
    let mut command = Command::new(sysroot.join("bin/cargo"));
    command.current_dir(workspace()).env("PATH", env::join_paths(path)?);
    command.env("RUSTC", sysroot.join("bin/rustc"));
    Ok(command)
}

pub fn pinned_sysroot() -> Result<PathBuf> {
    let mut rustc = Command::new("rustc");
    if Command::new("rustc").arg("--version").read()?.split(' ').nth(1) != Some(RUST_VERSION) {
        Command::new("rustup")
            .args(["toolchain", "install", RUST_VERSION, "--profile=minimal", "-c", "clippy"])
            .run()
            .with_context(|| format!("the eBPF object is built with Rust {RUST_VERSION}"))?;
        rustc = Command::new("rustup");
        rustc.args(["run", RUST_VERSION, "rustc"]);
    }
    Ok(rustc.args(["--print", "sysroot"]).read()?.into())
}

/// Returns the path of the standard library's source. Installs it with rustup, or from conda-forge
/// if rustup cannot download it.
fn library_source(sysroot: &Path) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let prefix = cache()?.join("src");
    let installed =
        || [sysroot, &prefix].map(|root| root.join(LIBRARY)).into_iter().find(|dir| dir.exists());
    if installed().is_none() {
        let toolchain = sysroot.file_name().unwrap_or_default();
        let mut rustup = Command::new("rustup");
        rustup.args(["component", "add", "rust-src", "--toolchain"]).arg(toolchain);
        if rustup.stderr(Stdio::null()).run().is_err() && find_program("micromamba").is_some() {
            Command::new("micromamba")
                .args(["create", "-qy", "-c", "conda-forge", "--no-deps", "-p"])
                .arg(&prefix)
                .arg(format!("rust-src={RUST_VERSION}"))
                .run()?;
        }
    }
    installed().context("the source of `core` is missing: run `rustup component add rust-src`")
}

/// Returns the path of bpf-linker, which is built on first use against rustc's own LLVM.
fn linker(sysroot: &Path, cache: &Path) -> Result<PathBuf> {
    let root = cache.join(format!("bpf-linker-{LINKER_VERSION}"));
    let linker = root.join("bin/bpf-linker");
    if linker.exists() {
        return Ok(linker);
    }
    let llvm = fs::read_dir(sysroot.join("lib"))?
        .filter_map(Result::ok)
        .find(|entry| entry.file_name().to_string_lossy().starts_with("libLLVM.so."))
        .context("this rustc ships no shared LLVM: install Rust with rustup")?;
    // The linker loads LLVM from here whenever it runs.
    let lib = root.join("llvm/lib");
    let _ = fs::remove_dir_all(&lib);
    fs::create_dir_all(&lib)?;
    symlink(llvm.path(), lib.join(llvm.file_name()))?;
    symlink(llvm.path(), lib.join("libLLVM.so"))?;
    pinned_cargo(sysroot)?
        .current_dir(cache)
        .args(["install", "bpf-linker", "--version", LINKER_VERSION, "--locked", "--debug"])
        .args(["--no-default-features", "--features", LINKER_FEATURE, "--root"])
        .arg(&root)
        .env("LLVM_PREFIX", root.join("llvm"))
        .run()?;
    Ok(linker)
}
