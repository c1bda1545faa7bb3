//! Records short-lived processes with a symbol filter for ten minutes. recorder's memory must stay
//! flat, and its ledger must balance.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Child;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Case;
use super::harness::Bench;
use super::table::{Quartiles, Row, Target};
use crate::shell::Run;

pub const CASES: &[Case] = &[Case { name: "soak", measure: growth }];

const MINUTES: usize = 10;
/// Queues and caches fill during the first minutes.
const WARM_MINUTES: usize = 2;
const MODES: [(&str, &str); 2] = [
    ("flight", "--overwrite=1M --switch-output=20s --switch-max-files 2"),
    ("parts", "-z --switch-output=20s"),
];
/// A script that starts processes until the file `go` is removed, and prints how many it started.
const WORKLOAD: &str =
    "n=0; while [ -e go ]; do faults 20 20; sleep 0.04; n=$((n + 2)); done; echo $n";

struct Soak {
    name: &'static str,
    dir: PathBuf,
    recorder: Child,
    /// recorder's resident memory at the end of each minute.
    resident_mib: Vec<f64>,
}

impl Soak {
    fn start(bench: &Bench, (name, flags): (&'static str, &str)) -> Result<Self> {
        let dir = bench.scratch().join(name);
        fs::create_dir(&dir)?;
        File::create(dir.join("go"))?;
        let recorder = bench
            .recorder()
            .args("record -q -e page-faults -c 1 -g --filter sym==touch_wanted".split(' '))
            .args(flags.split(' '))
            .args(["--", "sh", "-c", WORKLOAD])
            .current_dir(&dir)
            .stdout(File::create(dir.join("processes"))?)
            .spawn()?;
        Ok(Self { name, dir, recorder, resident_mib: Vec::new() })
    }

    fn note_memory(&mut self) -> Result<()> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.recorder.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        let kib: f64 = line.context("the recorder ended")?.trim_end_matches("kB").trim().parse()?;
        self.resident_mib.push(kib / 1024.0);
        Ok(())
    }

    /// Stops the recording, checks its ledger, and returns the memory growth after warm-up in MiB.
    fn finish(mut self, bench: &Bench) -> Result<f64> {
        fs::remove_file(self.dir.join("go"))?;
        ensure!(self.recorder.wait()?.success(), "the recorder failed");
        // A flight recorder's last file accounts for the whole run, whereas parts must be summed.
        let has_last = self.dir.join("perf.data").exists();
        let mut sums = [0; 5];
        for file in fs::read_dir(&self.dir)? {
            let name = file?.file_name().display().to_string();
            if name == "perf.data" || !has_last && name.starts_with("perf.data.") {
                let mut report = bench.recorder();
                report.args(["report", "--stats", "--json", "-i", &name]).current_dir(&self.dir);
                let stats: Value = serde_json::from_str(&report.read()?)?;
                let keys = ["kept", "overwritten", "filtered", "lost", "count"];
                for (sum, key) in sums.iter_mut().zip(keys) {
                    *sum += stats["events"][0][key].as_u64().unwrap_or(0);
                }
            }
        }
        let [kept, overwritten, filtered, lost, count] = sums;
        let processes = fs::read_to_string(self.dir.join("processes"))?;
        println!(
            "{}: {} processes; {kept} kept, {overwritten} overwritten, {filtered} filtered and \
             {lost} lost of {count}; MiB by minute: {:.1?}",
            self.name,
            processes.trim(),
            self.resident_mib
        );
        ensure!(kept > 0 && kept + overwritten + filtered + lost == count, "the ledger is off");
        let warm = &self.resident_mib[WARM_MINUTES - 1..];
        Ok(warm.iter().copied().fold(0.0, f64::max) - warm[0])
    }
}

fn growth(bench: &Bench) -> Result<Row> {
    let mut soaks: Vec<_> =
        MODES.into_iter().map(|mode| Soak::start(bench, mode)).collect::<Result<_>>()?;
    for _ in 0..MINUTES {
        sleep(Duration::from_secs(60));
        soaks.iter_mut().try_for_each(Soak::note_memory)?;
    }
    let growths: Vec<_> = soaks.into_iter().map(|soak| soak.finish(bench)).collect();
    let worst = growths.into_iter().try_fold(0.0, |worst, mib| mib.map(|mib| mib.max(worst)))?;
    let recorder = Quartiles::of(vec![worst]);
    Ok(Row { unit: "MiB", target: Target::MaxValue(1.0), recorder, perf: None })
}
