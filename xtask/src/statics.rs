//! Static binaries, which run on any Linux of their architecture.

use std::path::PathBuf;
use std::process::Command;
use std::{env, thread};

use anyhow::Result;

use crate::shell::{Run, cargo, target_dir};
use crate::{build_ebpf, packages};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Architecture {
    X86_64,
    Aarch64,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];

    pub fn name(self) -> &'static str {
        ["x86_64", "aarch64"][self as usize]
    }

    pub fn debian_name(self) -> &'static str {
        ["amd64", "arm64"][self as usize]
    }

    pub fn is_native(self) -> bool {
        self.name() == env::consts::ARCH
    }

    /// Each architecture has its own target folder, so that both can be built at once.
    pub fn target_dir(self) -> PathBuf {
        target_dir().join(format!("static-{}", self.name()))
    }

    /// Returns a cargo command for a static build. `library` lists the crates of the standard
    /// library to build if it is not installed for the target.
    pub fn cargo(self, verb: &str, library: &str) -> Result<Command> {
        let triple = format!("{}-unknown-linux-gnu", self.name());
        let installed =
            Command::new("rustc").args(["--print=target-libdir", "--target", &triple]).read()?;
        let has_library = PathBuf::from(installed).exists();
        let mut command =
            if has_library { cargo() } else { build_ebpf::cargo_with_library_source()? };
        command
            .args([verb, "--locked", "--target", &triple, "--target-dir"])
            .arg(self.target_dir());
        command.args((!has_library).then(|| format!("-Zbuild-std={library}")));
        command.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static");
        if !self.is_native() {
            let compiler = format!("gcc-{}-linux-gnu", self.name().replace('_', "-"));
            packages::install(&[&compiler, &format!("libc6-dev-{}-cross", self.debian_name())])?;
            command.arg(format!("--config=target.{triple}.linker='{}-linux-gnu-gcc'", self.name()));
        }
        Ok(command)
    }
}

/// Builds a binary for each architecture, and returns their paths. A build is mostly
/// single-threaded, so they run in parallel.
pub fn build(architectures: &[Architecture], profile: &str) -> Result<Vec<PathBuf>> {
    let prepare = |architecture: &Architecture| {
        let mut command = architecture.cargo("build", "std,panic_abort")?;
        command.args(["--package=recorder", "--config=profile.release.strip=true"]);
        command.args(["--profile", profile]);
        Ok(command)
    };
    let mut commands = architectures.iter().map(prepare).collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let builds =
            Vec::from_iter(commands.iter_mut().map(|command| scope.spawn(|| command.run())));
        builds.into_iter().try_for_each(|build| build.join().expect("no build's thread panics"))
    })?;
    let path = |it: &Architecture| {
        it.target_dir().join(format!("{}-unknown-linux-gnu/{profile}/recorder", it.name()))
    };
    Ok(architectures.iter().map(path).collect())
}
