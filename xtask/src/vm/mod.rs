//! `cargo xtask vm`: runs end-to-end tests on Debian's kernels under software emulation.
//!
//! A guest mounts the host's files read-only over 9p, so it runs the same binaries that were built
//! here. The exception is the `debian` guest, which is a full installation: see [`system`].

mod image;
mod selection;
mod system;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};

use crate::shell::Run;
use crate::statics::{self, Architecture};
use crate::suite::Suite;
use crate::tally::Tally;
use crate::{dist, packages, peers};
use image::Image;
use system::System;

/// Tells the tests that they may change the kernel's settings and take CPUs offline.
const DISPOSABLE: &str = "RECORDER_DISPOSABLE_VM=1";

/// Tells the tests that recorder is installed, and that systemd is running.
const INSTALLED: &str = "RECORDER_INSTALLED=1";

const TIME_LIMIT: &str = "60m";

#[derive(clap::Args)]
pub struct Args {
    /// Which guests to boot. If 5.10, arm64 or debian is among them, all use the static binaries
    #[arg(long, value_delimiter = ',', default_value = "arm64,5.10,6.1,6.12,debian")]
    kernel: Vec<Guest>,
    /// Build the static binaries with less optimisation, in half the time
    #[arg(long)]
    rough: bool,
    /// Run only a few kernel-specific tests in each guest; implies --rough
    #[arg(long, conflicts_with = "filter")]
    quick: bool,
    /// Run the tests whose names contain this ('' for all), in place of the default selection
    filter: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Guest {
    #[value(name = "5.10")]
    V5_10,
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
    /// Linux 6.1 on a Cortex-A72, whose PMU is emulated too
    Arm64,
    /// A full Debian 12 installation, with systemd and recorder's .deb
    Debian,
}

impl Guest {
    fn name(self) -> &'static str {
        ["5.10", "6.1", "6.12", "arm64", "debian"][self as usize]
    }

    fn architecture(self) -> Architecture {
        if self == Self::Arm64 { Architecture::Aarch64 } else { Architecture::X86_64 }
    }
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(Architecture::X86_64.is_native(), "the guests run the host's programs, on x86-64");
    let (native, guests) = (Suite::prepare()?, &args.kernel);
    let listing = Command::new(&native.executable).arg("--list").read()?;
    let tests = Vec::from_iter(
        listing.lines().filter_map(|line| Some(line.strip_suffix(": test")?.to_owned())),
    );
    let mut selections = Vec::new();
    for &guest in guests {
        let tests = selection::select(&tests, guest, args)?;
        // Given no names, the harness would run every test.
        selections.extend((!tests.is_empty()).then_some((guest, tests)));
    }
    // Provision during the build, since downloading and unpacking leave CPUs idle.
    let (binaries, boots) = thread::scope(|scope| {
        let boots = scope.spawn(|| {
            selections.iter().map(|it| Boot::provision(it.0)).collect::<Result<Vec<_>>>()
        });
        (build_static_binaries(args), boots.join().expect("provisioning does not panic"))
    });
    let (binaries, mut machines) = (binaries?, Vec::new());
    for ((guest, tests), boot) in selections.into_iter().zip(boots?) {
        let mut machine = Machine::new(guest, boot, &native, tests)?;
        if let Some((_, binary)) = binaries.iter().find(|it| it.0 == guest.architecture()) {
            machine.give(binary)?;
        }
        machines.push(machine);
    }

    // Each guest is emulated by one thread, so several can run in parallel.
    let (waiting, results) = (Mutex::new(machines.iter()), Mutex::new(Vec::new()));
    let work = || {
        while let Some(machine) = { waiting.lock().expect("no thread panics").next() } {
            let mut tally = Tally::labelled(machine.guest.name());
            let outcome =
                machine.test(&mut tally).with_context(|| format!("on {}", machine.guest.name()));
            results.lock().expect("no thread panics").push((tally, outcome));
        }
    };
    let threads = thread::available_parallelism()?.get().min(machines.len());
    thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let (tallies, outcomes): (Vec<_>, Vec<_>) = results.into_inner()?.into_iter().unzip();
    let mut total = Tally::default();
    tallies.into_iter().for_each(|tally| total.add(tally));
    println!("{}", total.summary());
    outcomes.into_iter().collect()
}

/// One for each architecture among the guests, or none if they can all run the host's binary.
fn build_static_binaries(args: &Args) -> Result<Vec<(Architecture, PathBuf)>> {
    let guests = &args.kernel;
    if !guests.iter().any(|guest| matches!(guest, Guest::V5_10 | Guest::Arm64 | Guest::Debian)) {
        return Ok(Vec::new());
    }
    let mut needed = Architecture::ALL.to_vec();
    needed.retain(|&it| guests.iter().any(|guest| guest.architecture() == it));
    let profile = if args.quick || args.rough { "rough" } else { "release" };
    let binaries = statics::build(&needed, profile)?;
    Ok(needed.into_iter().zip(binaries).collect())
}

/// Quotes each word for a shell, and puts a space before each.
fn quoted(words: &[String]) -> String {
    words.iter().map(|word| format!(" '{}'", word.replace('\'', r"'\''"))).collect()
}

enum Boot {
    Kernel(Image),
    /// A full Debian system, and the path of the .deb to install in it.
    System(System, PathBuf),
}

impl Boot {
    fn provision(guest: Guest) -> Result<Self> {
        packages::install(&["cpio", "xz-utils"])?;
        Ok(match guest {
            Guest::Debian => Self::System(System::provision()?, PathBuf::new()),
            _ => Self::Kernel(Image::provision(guest)?),
        })
    }
}

struct Machine {
    guest: Guest,
    qemu: PathBuf,
    boot: Boot,
    suite: Suite,
    tests: Vec<String>,
}

impl Machine {
    fn new(guest: Guest, boot: Boot, native: &Suite, tests: Vec<String>) -> Result<Self> {
        let architecture = guest.architecture();
        let package = if guest == Guest::Arm64 { "qemu-system-arm" } else { "qemu-system-x86" };
        let qemu = packages::program(&format!("qemu-system-{}", architecture.name()), package)?;
        let mut suite = native.clone();
        if !architecture.is_native() {
            suite = Suite::for_guest(architecture)?;
            suite.set(peers::PERF_6_1_VARIABLE, "/usr/bin/perf".as_ref());
        }
        Ok(Self { guest, qemu, boot, suite, tests })
    }

    /// Makes this static binary the one that the guest tests.
    fn give(&mut self, binary: &Path) -> Result<()> {
        match &mut self.boot {
            Boot::Kernel(_) => self.suite.set(Suite::RECORDER, binary),
            Boot::System(_, package) => {
                *package = dist::package_for_tests(self.guest.architecture(), binary)?;
                self.suite.set(Suite::RECORDER, "/usr/bin/recorder".as_ref());
                self.suite.environment.extend([INSTALLED.into(), "PATH=/usr/sbin:/usr/bin".into()]);
            }
        }
        Ok(())
    }

    /// Boots, runs the tests as root, and powers off.
    fn test(&self, tally: &mut Tally) -> Result<()> {
        let mut arguments = self.suite.environment.clone();
        arguments.extend([DISPOSABLE.into(), self.suite.executable.display().to_string()]);
        arguments.extend(["--exact", "--test-threads=1", "--color=never"].map(str::to_owned));
        arguments.extend_from_slice(&self.tests);
        let scratch = tempfile::tempdir()?;
        let (board, console): (&[&str], _) = match self.guest {
            Guest::Arm64 => (&["-M", "virt", "-cpu", "cortex-a72"], "ttyAMA0"),
            // QEMU 7.2's `cmpxchg16b` can leave garbage in the flags, and an interrupt just after
            // it then crashes the kernel. Linux does without the instruction.
            _ => (&["-cpu", "qemu64,-cx16"], "ttyS0"),
        };
        let mut command = Command::new("timeout");
        command
            .args(["--foreground", TIME_LIMIT])
            .arg(&self.qemu)
            .args(board)
            // With a thread per CPU, one CPU can hit a breakpoint that the kernel has already
            // removed while patching its own code, which crashes the guest.
            .args(["-accel", "tcg,thread=single", "-smp", "2", "-m", "2G"])
            .args(["-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"])
            .current_dir(scratch.path())
            .stdin(Stdio::null());
        // Without `no_timer_check`, the boot-time timer check would panic on a busy host.
        let mut settings =
            format!("console={console} loglevel=3 panic=-1 mitigations=off no_timer_check");
        match &self.boot {
            Boot::Kernel(image) => image.configure(&mut command, &arguments, scratch.path())?,
            Boot::System(system, package) => {
                let executable = &self.suite.executable;
                system.configure(&mut command, package, executable, &arguments, scratch.path())?;
                settings += " root=/dev/vda rw quiet systemd.show_status=no";
            }
        }
        command.arg("-append").arg(settings);
        tally.run(command)?;
        match fs::read_to_string(scratch.path().join("status")).unwrap_or_default().trim() {
            "0" => Ok(()),
            "" => bail!("the guest stopped before its command ended"),
            status => bail!("the guest's command exited with status {status}"),
        }
    }
}
