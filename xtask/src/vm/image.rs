//! What the guest boots: a Debian kernel, and an initramfs that mounts the host's files.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::Series;
use crate::packages;
use crate::shell::{Run, cache_dir};

/// The kernel, busybox and the modules for 9p over virtio, cached between runs.
pub struct Image {
    dir: PathBuf,
}

impl Image {
    pub fn provision(series: Series) -> Result<Self> {
        let (metapackage, extra_modules) = match series {
            Series::V6_1 => ("linux-image-amd64", &["*/kernel/fs/fscache"][..]),
            Series::V6_12 => ("linux-image-6.12-amd64", &[][..]),
        };
        let cache = cache_dir("recorder-vm")?;
        let dir = cache.join(metapackage);
        if !dir.exists() {
            let scratch = tempfile::tempdir_in(&cache)?;
            let kernel = packages::download(&packages::resolve(metapackage)?, scratch.path())?;
            let busybox = packages::download("busybox-static", scratch.path())?;
            shell(include_str!("unpack.sh"), scratch.path())
                .args([kernel, busybox])
                .args(extra_modules)
                .run()?;
            fs::rename(scratch.path().join("image"), &dir)?;
        }
        Ok(Self { dir })
    }

    pub fn kernel(&self) -> PathBuf {
        self.dir.join("vmlinuz")
    }

    /// Packs, under `scratch`, an initramfs that runs `env` with these arguments.
    pub fn initramfs(&self, arguments: &[String], scratch: &Path) -> Result<PathBuf> {
        let root = scratch.join("root");
        Command::new("cp").arg("-r").arg(self.dir.join("root")).arg(&root).run()?;
        fs::write(root.join("init"), include_str!("init.sh"))?;
        fs::set_permissions(root.join("init"), Permissions::from_mode(0o755))?;
        let quoted = arguments.iter().map(|word| format!(" '{}'", word.replace('\'', r"'\''")));
        fs::write(root.join("arguments"), format!("set --{}\n", quoted.collect::<String>()))?;
        let archive = scratch.join("initramfs");
        shell("find . | ./busybox cpio -o -H newc", &root).stdout(File::create(&archive)?).run()?;
        Ok(archive)
    }
}

fn shell(script: &str, dir: &Path) -> Command {
    let mut command = Command::new("bash");
    command.args(["-euo", "pipefail", "-c", script, "bash"]).current_dir(dir);
    command
}
