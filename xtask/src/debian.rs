//! Downloads packages of any Debian release and architecture from this system's mirror, without
//! installing them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::packages;
use crate::shell::Run;
use crate::statics::Architecture;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub struct Archive {
    /// Holds apt's state.
    dir: PathBuf,
    architecture: Architecture,
}

/// Returns the URL of this system's apt source with the given label, such as `Debian-Security`.
pub fn mirror(label: &str) -> Result<String> {
    packages::update_lists()?;
    let query = ["indextargets", "--format", "$(REPO_URI)", &format!("Label: {label}")];
    let addresses = Command::new("apt-get").args(query).read()?;
    Ok(addresses.lines().next().with_context(|| format!("apt has no source of {label}"))?.into())
}

impl Archive {
    /// `suite` is a release such as `bookworm`, or its security updates, such as
    /// `bookworm-security`.
    pub fn open(suite: &str, architecture: Architecture, dir: &Path) -> Result<Self> {
        let mirror =
            mirror(if suite.ends_with("-security") { "Debian-Security" } else { "Debian" })?;
        fs::create_dir_all(dir.join("lists/partial"))?;
        fs::write(dir.join("status"), "")?;
        fs::write(
            dir.join("sources.list"),
            format!("deb [signed-by={KEYRING}] {mirror} {suite} main\n"),
        )?;
        let archive = Self { dir: dir.into(), architecture };
        archive.apt("apt-get").args(["update", "-qq"]).run()?;
        Ok(archive)
    }

    fn apt(&self, program: &str) -> Command {
        let (dir, architecture) = (self.dir.display(), self.architecture.debian_name());
        let options = [
            format!("Dir::State::Lists={dir}/lists"),
            format!("Dir::State::Status={dir}/status"),
            format!("Dir::Etc::SourceList={dir}/sources.list"),
            format!("Dir::Cache={dir}"),
            format!("APT::Architecture={architecture}"),
            format!("APT::Architectures={architecture}"),
            "Dir::Etc::SourceParts=-".into(),
            // apt's own download user cannot write to a private folder.
            "APT::Sandbox::User=root".into(),
        ];
        let mut command = Command::new(program);
        command.args(options.iter().flat_map(|option| ["-o", option])).current_dir(&self.dir);
        command
    }

    /// Returns the package that a metapackage currently depends on.
    pub fn resolve(&self, metapackage: &str) -> Result<String> {
        let relations = self.apt("apt-cache").args(["depends", metapackage]).read()?;
        let target = relations.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(target.with_context(|| format!("apt does not know {metapackage}"))?.to_owned())
    }

    /// Returns the names of these packages and of all their dependencies.
    pub fn with_dependencies(&self, packages: &[&str]) -> Result<Vec<String>> {
        let plan = self
            .apt("apt-get")
            .args(["install", "--simulate", "--no-install-recommends"])
            .args(packages)
            .read()?;
        let names = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        Ok(names.map(str::to_owned).collect())
    }

    /// Downloads the packages, and returns the path of each .deb.
    pub fn download(&self, packages: &[String]) -> Result<Vec<PathBuf>> {
        self.apt("apt-get").args(["download", "-qq"]).args(packages).run()?;
        let files = Vec::from_iter(self.dir.read_dir()?.flatten());
        let file_of = |package: &String| {
            let prefix = format!("{package}_");
            let file =
                files.iter().find(|file| file.file_name().to_string_lossy().starts_with(&prefix));
            Ok(file.with_context(|| format!("apt-get did not download {package}"))?.path())
        };
        packages.iter().map(file_of).collect()
    }
}
