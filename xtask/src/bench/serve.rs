//! The cost of `recorder serve` with its defaults, on a host that runs PostgreSQL and a stream of
//! short-lived processes, while a collector fetches one profile after another.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::Case;
use super::harness::Bench;
use super::servers::Server;
use super::table::{Quartiles, Row, Target};
use crate::shell::Run;

pub const CASES: &[Case] = &[
    Case { name: "serve/cpu", measure: |bench| cost(bench, 2, 0) },
    Case { name: "serve/targets", measure: |bench| cost(bench, 2, 50) },
    Case { name: "serve/jvm", measure: beside_jvm },
];
pub const SOAK: Case = Case { name: "serve/soak", measure: |bench| cost(bench, 30, 0) };

const SCRAPES_A_MINUTE: usize = 4;
const MAX_PERCENT_OF_CORE: f64 = 0.5;
/// The CPU limit when each service is scraped as a target. OpenTelemetry's profiler states the same
/// limit.
const MAX_PERCENT_WITH_TARGETS: f64 = 1.0;
const BUSY_ONE_IN: u32 = 10;
const MAX_MEGABYTES: f64 = 60.0;
const MAX_MEGABYTES_WITH_JVM: f64 = 100.0;
/// The minutes after which the window is full, and memory must stop growing.
const WARM_MINUTES: usize = 16;
const MAX_GROWTH_MEGABYTES: f64 = 2.0;
/// A script that starts processes until the file `go` is removed, and prints how many it started.
const STREAM: &str = "n=0; while [ -e go ]; do ls /usr/bin | sort | cksum > /dev/null; \
    sleep 0.05; n=$((n + 4)); done; echo $n";

/// A child process that is terminated when this is dropped.
pub struct KillOnDrop(pub Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}

fn figure_after(text: &str, key: &str) -> Result<f64> {
    let line = text.lines().find_map(|line| line.strip_prefix(key));
    Ok(line
        .and_then(|it| it.split_whitespace().next())
        .with_context(|| format!("no {key}"))?
        .parse()?)
}

/// Starts a client for each service that fetches profiles back to back. The clients are staggered
/// over the scrape interval, as a collector's are.
fn scrape_services(url: &str, services: u32, minutes: usize) -> Result<Vec<KillOnDrop>> {
    let interval = Duration::from_secs(60 / SCRAPES_A_MINUTE as u64);
    let scrape = |service| {
        // Each busy service is simulated by the target `other`, which has the host's load. A
        // different filter for each keeps their series apart.
        let target = match service % BUSY_ONE_IN {
            0 => format!("other&filter=pid!={}", service + 1),
            _ => format!("{service}.service"),
        };
        let query = format!("seconds={}&service={target}", interval.as_secs());
        let urls =
            vec![format!("{url}debug/pprof/profile?{query}"); (minutes + 1) * SCRAPES_A_MINUTE];
        std::thread::sleep(interval / services);
        let mut curl = Command::new("curl");
        Ok(KillOnDrop(
            curl.args(["-sSf", "--noproxy", "*"]).args(urls).stdout(Stdio::null()).spawn()?,
        ))
    };
    (0..services).map(scrape).collect()
}

fn cost(bench: &Bench, minutes: usize, services: u32) -> Result<Row> {
    let database = Server::postgresql()?;
    let load = format!("{} -S -c 2 -T {}", database.client, 60 * minutes + 60);
    let _load = KillOnDrop(
        Command::new("env")
            .args(load.split(' '))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?,
    );
    measure(bench, minutes, services, MAX_MEGABYTES)
}

/// The load is javac, which compiles one file again and again.
fn beside_jvm(bench: &Bench) -> Result<Row> {
    let driver = r#"class Driver { public static void main(String[] arguments) {
        for (;;) com.sun.tools.javac.Main.compile(new String[] {"-proc:none", "-d", "out", arguments[0]}); } }"#;
    fs::write(bench.scratch().join("Driver.java"), driver)?;
    fs::write(
        bench.scratch().join("Rounds.java"),
        include_str!("../../../tests/programs/Rounds.java"),
    )?;
    let _load = KillOnDrop(
        Command::new("java")
            .args(["Driver.java", "Rounds.java"])
            .current_dir(bench.scratch())
            .spawn()?,
    );
    measure(bench, 3, 0, MAX_MEGABYTES_WITH_JVM)
}

/// Measures the server's CPU use while the whole host and `services` services are scraped. Fails if
/// its memory exceeds the limit or keeps growing.
fn measure(bench: &Bench, minutes: usize, services: u32, max_megabytes: f64) -> Result<Row> {
    let go = bench.scratch().join("go");
    File::create(&go)?;
    let mut shell = Command::new("sh");
    let mut stream = KillOnDrop(
        shell.args(["-c", STREAM]).current_dir(bench.scratch()).stdout(Stdio::piped()).spawn()?,
    );
    let mut agent = KillOnDrop(
        bench
            .recorder()
            .args(["serve", "--listen", "127.0.0.1:0"])
            .stderr(Stdio::piped())
            .spawn()?,
    );
    let mut log =
        BufReader::new(agent.0.stderr.take().context("no log")?).lines().map_while(Result::ok);
    let url = log
        .find_map(|line| Some(line[line.find("http://")?..].to_owned()))
        .context("it did not start")?;
    let _scrapers = scrape_services(&url, services, minutes)?;
    let get = |path: &str, flags: &[&str]| {
        Command::new("curl")
            .args(["-sSf", "--noproxy", "*"])
            .args(flags)
            .arg(format!("{url}{path}"))
            .read()
    };
    let profile_bytes = |query: &str| -> Result<f64> {
        let flags = ["-o", "/dev/null", "-w", "%{size_download}"];
        Ok(get(&format!("debug/pprof/profile?{query}"), &flags)?.trim().parse()?)
    };
    let megabytes = |key| -> Result<f64> {
        Ok(figure_after(&fs::read_to_string(format!("/proc/{}/status", agent.0.id()))?, key)?
            * 1024.0
            / 1e6)
    };
    let cpu_seconds = || figure_after(&get("metrics", &[])?, "process_cpu_seconds_total");

    let (mut sizes, mut resident, mut shares) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..minutes {
        let (began, before) = (Instant::now(), cpu_seconds()?);
        let mut spent = 0.0;
        for _ in 0..SCRAPES_A_MINUTE {
            sizes.push(profile_bytes(&format!("seconds={}", 60 / SCRAPES_A_MINUTE))?);
            spent = cpu_seconds()? - before;
        }
        shares.push(100.0 * spent / began.elapsed().as_secs_f64());
        resident.push(megabytes("VmRSS:")?);
    }
    let (metrics, peak, asked) = (get("metrics", &[])?, megabytes("VmHWM:")?, Instant::now());
    let whole_window = (profile_bytes("last=15m")?, asked.elapsed());
    let samples = |fate| {
        figure_after(
            &metrics,
            &format!(r#"recorder_samples_total{{event="cpu-clock:I",fate="{fate}"}}"#),
        )
    };
    fs::remove_file(go)?;
    let processes = std::io::read_to_string(stream.0.stdout.take().context("no count")?)?;
    let (kept, lost, window) =
        (samples("kept")?, samples("lost")?, figure_after(&metrics, "recorder_window_bytes")?);
    println!(
        "{} processes; {kept} samples kept and {lost} lost; a profile has {:.0} bytes; the window has {window}, \
         and gives {} in {:.0?}\nMB by minute: {resident:.1?}, at most {peak:.1}\n% by minute: {shares:.2?}",
        processes.trim(),
        sizes.iter().sum::<f64>() / sizes.len() as f64,
        whole_window.0,
        whole_window.1,
    );
    ensure!(kept > 0.0 && lost == 0.0, "samples are missing");
    ensure!(peak <= max_megabytes, "it took more than {max_megabytes} MB");
    if let Some(warm @ [first, ..]) = resident.get(WARM_MINUTES - 1..) {
        ensure!(warm.iter().all(|it| it - first <= MAX_GROWTH_MEGABYTES), "its memory grows");
    }
    Ok(Row {
        unit: "%",
        target: Target::MaxValue(if services == 0 {
            MAX_PERCENT_OF_CORE
        } else {
            MAX_PERCENT_WITH_TARGETS
        }),
        recorder: Quartiles::of(shares),
        perf: None,
    })
}
