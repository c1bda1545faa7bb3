//! `cargo xtask dist`: for each architecture a static binary, a tarball and a Debian package.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{Run, cargo, target_dir, workspace};
use crate::statics::{self, Architecture};
use crate::suite;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DOCUMENTS: [&str; 5] = ["README.md", "CHANGELOG.md", "LICENSE-APACHE", "LICENSE-MIT", "docs"];

const COPYRIGHT: &str = "\
recorder is licensed under MIT or Apache-2.0, at your option: see LICENSE-MIT and LICENSE-APACHE.

The binary is linked statically with the GNU C Library, which is under LGPL-2.1-or-later. Its source is at
https://sourceware.org/glibc/, and `cargo xtask dist` links recorder's source with any other version.

These crates are built in. The licence files that come with them are in licenses/.
";

pub fn run() -> Result<()> {
    let binaries = statics::build(&Architecture::ALL, "release")?;
    pack_all(Architecture::ALL.into_iter().zip(binaries), &target_dir().join("dist"))
}

/// Builds a .deb like the released one but with this binary, and returns its path.
pub fn package_for_tests(architecture: Architecture, binary: &Path) -> Result<PathBuf> {
    let folder = target_dir().join("dist-for-tests");
    pack_all([(architecture, binary.into())], &folder)?;
    Ok(folder.join(package_name(architecture)))
}

fn package_name(architecture: Architecture) -> String {
    format!("recorder_{VERSION}_{}.deb", architecture.debian_name())
}

fn pack_all(
    binaries: impl IntoIterator<Item = (Architecture, PathBuf)>,
    dist: &Path,
) -> Result<()> {
    fs::create_dir_all(dist)?;
    let scratch = tempfile::tempdir_in(dist)?;
    let root = scratch.path().join("root");
    stage(&root.join("usr"))?;
    fs::create_dir(root.join("DEBIAN"))?;
    binaries.into_iter().try_for_each(|(architecture, it)| pack(architecture, &it, &root, dist))
}

fn pack(architecture: Architecture, binary: &Path, root: &Path, dist: &Path) -> Result<()> {
    let name = format!("recorder-{VERSION}-{}-linux", architecture.name());
    let (alone, tarball) = (dist.join(&name), dist.join(format!("{name}.tar.gz")));
    fs::copy(binary, &alone)?;
    fs::copy(binary, root.join("usr/bin/recorder"))?;
    fs::write(
        root.join("DEBIAN/control"),
        control_file(&root.join("usr"), architecture.debian_name())?,
    )?;
    // Set the modes explicitly, so that the packages do not depend on the builder's umask.
    Command::new("chmod").args(["-R", "u=rwX,go=rX"]).args([root, &alone]).run()?;
    Command::new("tar")
        .args(["--sort=name", "--owner=0", "--group=0", "--numeric-owner"])
        .arg(format!("--transform=s,^usr,{name},"))
        .arg("-czf")
        .arg(&tarball)
        .arg("usr")
        .current_dir(root)
        .run()?;
    let package = dist.join(package_name(architecture));
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "--build"])
        .args([root, &package])
        .read()?;
    println!("{}\n{}\n{}", alone.display(), tarball.display(), package.display());
    Ok(())
}

/// Fills `prefix`, which is laid out like `/usr`, with everything but the binary.
fn stage(prefix: &Path) -> Result<()> {
    let (share, documents) = (prefix.join("share"), prefix.join("share/doc/recorder"));
    fs::create_dir_all(prefix.join("bin"))?;
    fs::create_dir_all(&documents)?;
    fs::copy("/usr/share/common-licenses/LGPL-2.1", documents.join("LICENSE-GLIBC"))?;
    let mut build = cargo();
    build.args(["build", "--locked", "--example=manuals"]).args(suite::PACKAGES);
    Command::new(suite::executable("manuals", false, build)?).arg(&share).run()?;
    Command::new("gzip").arg("-9nr").arg(share.join("man")).run()?;
    Command::new("cp").arg("-r").args(DOCUMENTS).arg(&documents).current_dir(workspace()).run()?;
    // The systemd unit is installed, but not enabled.
    let units = prefix.join("lib/systemd/system");
    fs::create_dir_all(&units)?;
    fs::write(units.join("recorder.service"), include_str!("../recorder.service"))?;
    write_notices(&documents)
}

/// Lists the crates that are linked in, and copies their licence files.
fn write_notices(documents: &Path) -> Result<()> {
    let tree =
        ["tree", "--locked", "--package=recorder", "--edges=normal,no-proc-macro", "--prefix=none"];
    let linked = cargo().args(tree).read()?;
    let metadata = ["metadata", "--locked", "--format-version=1", "--filter-platform=host-tuple"];
    let metadata: Value = serde_json::from_str(&cargo().args(metadata).read()?)?;
    let mut copyright = format!("{COPYRIGHT}\n");
    for package in metadata["packages"].as_array().context("cargo listed no packages")? {
        let [name, version, licence, manifest] = ["name", "version", "license", "manifest_path"]
            .map(|key| package[key].as_str().unwrap_or("see its files"));
        let is_linked = linked.lines().any(|line| line == format!("{name} v{version}"));
        if !is_linked {
            continue;
        }
        writeln!(copyright, "{name} {version}: {licence}")?;
        let folder = documents.join(format!("licenses/{name}-{version}"));
        for file in Path::new(manifest).with_file_name("").read_dir()?.flatten() {
            let file_name = file.file_name().to_string_lossy().to_uppercase();
            if ["LICEN", "COPYING", "NOTICE"].iter().any(|start| file_name.starts_with(start)) {
                fs::create_dir_all(&folder)?;
                Command::new("cp").arg("-rL").arg(file.path()).arg(&folder).run()?;
            }
        }
    }
    Ok(fs::write(documents.join("copyright"), copyright)?)
}

fn control_file(prefix: &Path, architecture: &str) -> Result<String> {
    let usage = Command::new("du").args(["-sk", "--apparent-size"]).arg(prefix).read()?;
    let kibibytes = usage.split_whitespace().next().unwrap_or("0");
    let maintainer = env::var("DEBEMAIL").unwrap_or_else(|_| "root@localhost".into());
    Ok(format!(
        "Package: recorder
Version: {VERSION}
Architecture: {architecture}
Maintainer: The recorder developers <{maintainer}>
Installed-Size: {kibibytes}
Section: devel
Priority: optional
Description: sampling profiler that filters in the kernel
 recorder samples programs or the whole machine, accounts for every sample
 and writes perf.data. It shows recordings as reports and flame graphs, and
 exports them for pprof and the Firefox Profiler.
"
    ))
}
