//! A guest that is a full Debian installation, with Debian's kernel settings, systemd as init, and
//! recorder installed from its .deb.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, as_root, cache_dir, target_dir};
use crate::{debian, packages};

const SUITE: &str = "bookworm";
/// The packages to add to the essential ones: those needed to boot, and those that the documented
/// commands use.
const PACKAGES: &str =
    "linux-image-cloud-amd64,systemd-sysv,dbus,udev,procps,sudo,openssl,curl,libcap2-bin";
/// Part of the cached image's name. Increase it to force a new image.
const IMAGE_VERSION: u32 = 1;

/// The systemd unit that unpacks the tests from the second disk, runs them, and writes their exit
/// status to the second serial port.
const UNIT: &str = "\
[Unit]
After=basic.target
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
Type=oneshot
ExecStart=/bin/sh -c 'tar -xf /dev/vdb -C / --no-overwrite-dir && sh /run-tests; echo $$? > /dev/ttyS1; sleep 1'
StandardOutput=file:/dev/ttyS0

[Install]
WantedBy=multi-user.target
";

/// The kernel, its initramfs and the root file system, cached between runs.
pub struct System {
    dir: PathBuf,
}

impl System {
    pub fn provision() -> Result<Self> {
        let cache = cache_dir("recorder-vm")?;
        let dir = cache.join(format!("{SUITE}-system-{IMAGE_VERSION}"));
        if !dir.exists() {
            eprintln!("xtask: installing Debian for a guest");
            packages::install(&["mmdebstrap", "e2fsprogs"])?;
            let scratch = tempfile::tempdir_in(&cache)?;
            fs::write(scratch.path().join("tests.service"), UNIT)?;
            as_root("bash")
                .args(["-euo", "pipefail", "-c", include_str!("install.sh"), "bash"])
                .args([SUITE, PACKAGES, &debian::mirror("Debian")?])
                .current_dir(&scratch)
                .run()?;
            fs::rename(scratch.path().join("image"), &dir)?;
        }
        Ok(Self { dir })
    }

    /// Configures QEMU to boot the system, install `package` and run `env` with these arguments.
    /// The guest gets copies of `executable` and of the workloads, at the same paths as on the
    /// host.
    pub fn configure(
        &self,
        qemu: &mut Command,
        package: &Path,
        executable: &Path,
        arguments: &[String],
        scratch: &Path,
    ) -> Result<()> {
        fs::copy(package, scratch.join("recorder.deb"))?;
        let script = format!("dpkg -i /recorder.deb && env{}\n", super::quoted(arguments));
        fs::write(scratch.join("run-tests"), script)?;
        let builds = target_dir().join("debug/build").read_dir()?.flatten();
        let workloads = builds
            .filter(|build| build.file_name().to_string_lossy().starts_with("recorder-tests-"))
            .map(|build| build.path().join("out"))
            .filter(|folder| folder.exists());
        let files = workloads.chain([executable.into()]);
        Command::new("tar")
            .args(["-c", "--owner=0", "--group=0", "recorder.deb", "run-tests", "-C", "/"])
            .args(files.map(|path| path.components().skip(1).collect::<PathBuf>()))
            .current_dir(scratch)
            .stdout(File::create(scratch.join("tests.tar"))?)
            .run()?;
        let root = self.dir.join("root.ext4");
        qemu.args(["-serial", "file:status", "-drive"])
            .arg(format!("if=virtio,format=raw,snapshot=on,file={}", root.display()))
            .args(["-drive", "if=virtio,format=raw,readonly=on,file=tests.tar", "-kernel"])
            .arg(self.dir.join("vmlinuz"))
            .arg("-initrd")
            .arg(self.dir.join("initrd"));
        Ok(())
    }
}
