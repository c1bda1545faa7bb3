//! What the guest boots: a Debian kernel, and an initramfs that mounts the host's files.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::{Guest, quoted};
use crate::debian::Archive;
use crate::shell::{Run, cache_dir, target_dir};

/// The packages that the tests need in a guest that cannot run the host's programs.
const USERLAND: [&str; 12] = [
    "dash",
    "coreutils",
    "util-linux",
    "mount",
    "grep",
    "sed",
    "libgcc-s1",
    "linux-perf",
    "python3.11-minimal",
    "ruby3.1",
    "php8.2-cli",
    "openjdk-17-jre-headless",
];

/// The kernel, busybox and the modules for 9p over virtio, cached between runs.
pub struct Image {
    dir: PathBuf,
}

impl Image {
    pub fn provision(guest: Guest) -> Result<Self> {
        let (suite, metapackage) = match guest {
            Guest::V5_10 => ("bullseye", "linux-image-amd64"),
            Guest::V6_1 | Guest::Debian => ("bookworm", "linux-image-amd64"),
            Guest::V6_12 => ("trixie", "linux-image-amd64"),
            Guest::Arm64 => ("bookworm", "linux-image-arm64"),
        };
        let cache = cache_dir("recorder-vm")?;
        // A longer list of packages needs a new image.
        let edition = if guest.architecture().is_native() {
            String::new()
        } else {
            format!("-{}", USERLAND.len())
        };
        let dir = cache.join(format!("{suite}-{metapackage}{edition}"));
        if !dir.exists() {
            eprintln!("xtask: downloading the guest {}", guest.name());
            let scratch = tempfile::tempdir_in(&cache)?;
            let archive = Archive::open(suite, guest.architecture(), scratch.path())?;
            let mut packages = vec![archive.resolve(metapackage)?, "busybox-static".into()];
            if !guest.architecture().is_native() {
                packages.extend(archive.with_dependencies(&USERLAND)?);
            }
            shell(include_str!("unpack.sh"), scratch.path())
                .args(archive.download(&packages)?)
                .run()?;
            fs::rename(scratch.path().join("image"), &dir)?;
        }
        Ok(Self { dir })
    }

    /// The guest's own root folder, or `None` if it uses the host's.
    fn userland(&self) -> Option<PathBuf> {
        Some(self.dir.join("userland")).filter(|dir| dir.exists())
    }

    /// Configures QEMU to boot the guest, share the host's files, and run `env` with these
    /// arguments.
    pub fn configure(
        &self,
        qemu: &mut Command,
        arguments: &[String],
        scratch: &Path,
    ) -> Result<()> {
        qemu.args(["-virtfs", "local,path=.,mount_tag=out,security_model=none", "-virtfs"])
            .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
            .arg("-kernel")
            .arg(self.dir.join("vmlinuz"))
            .arg("-initrd")
            .arg(self.initramfs(arguments, &target_dir(), scratch)?);
        Ok(())
    }

    /// Builds, under `scratch`, an initramfs that runs `env` with these arguments. The guest sees
    /// the folder `shared` at the same path as the host does, even if it has its own root.
    fn initramfs(&self, arguments: &[String], shared: &Path, scratch: &Path) -> Result<PathBuf> {
        let root = scratch.join("root");
        Command::new("cp").arg("-r").arg(self.dir.join("root")).arg(&root).run()?;
        fs::write(root.join("init"), include_str!("init.sh"))?;
        fs::set_permissions(root.join("init"), Permissions::from_mode(0o755))?;
        let userland = self.userland().unwrap_or("/".into());
        fs::create_dir_all(userland.join(shared.strip_prefix("/")?))?;
        let words = [&userland, shared].map(|path| path.display().to_string());
        fs::write(
            root.join("arguments"),
            format!("set --{}{}\n", quoted(&words), quoted(arguments)),
        )?;
        let archive = scratch.join("initramfs");
        shell("find . | cpio --quiet -o -H newc", &root).stdout(File::create(&archive)?).run()?;
        Ok(archive)
    }
}

fn shell(script: &str, dir: &Path) -> Command {
    let mut command = Command::new("bash");
    command.args(["-euo", "pipefail", "-c", script, "bash"]).current_dir(dir);
    command
}
