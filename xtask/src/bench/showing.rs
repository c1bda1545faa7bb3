//! The cost of drawing and exporting a million stacks, and of watching a program in `top`.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Case;
use super::harness::{Bench, Tool};
use super::reading::{DISTINCT, FIVEFOLD, Input, MAX_RUNS, MILLION};
use super::table::{Quartiles, Row, Target};
use crate::shell::Run;
use crate::{packages, viewers};

pub const CASES: &[Case] = &[
    Case { name: "show/flamegraph", measure: flame_graph },
    Case { name: "show/firefox", measure: |bench| firefox(bench, "profile.json") },
    Case { name: "show/firefox-gzip", measure: |bench| firefox(bench, "profile.json.gz") },
    Case { name: "show/html-size", measure: |bench| page_size(bench, &MILLION, 10.0) },
    Case { name: "show/html-redraw", measure: |bench| redrawing(bench, &MILLION) },
    Case { name: "show/html-distinct-size", measure: |bench| page_size(bench, &DISTINCT, 10.0) },
    Case { name: "show/html-distinct-redraw", measure: |bench| redrawing(bench, &DISTINCT) },
    Case { name: "show/html-fivefold-size", measure: |bench| page_size(bench, &FIVEFOLD, 100.0) },
    Case { name: "show/html-fivefold-redraw", measure: |bench| redrawing(bench, &FIVEFOLD) },
    Case { name: "show/top", measure: |bench| top(bench, ["spin", "1000000"]) },
    Case { name: "show/top-varied", measure: |bench| top(bench, ["stacks", "1000000000"]) },
];

const TOP_WARM_UP: Duration = Duration::from_secs(3);
const TOP_WINDOW: Duration = Duration::from_secs(5);

fn flame_graph(bench: &Bench) -> Result<Row> {
    let inferno = viewers::inferno()?;
    let pipeline = r#""$0" script --no-inline -i "$1" | "$2"/inferno-collapse-perf | "$2"/inferno-flamegraph > flame.svg"#;
    let (perf, inferno) = (bench.program(Tool::Perf).to_string_lossy(), inferno.to_string_lossy());
    let arguments = ["-o", "pipefail", "-c", pipeline, &perf, MILLION.file, &inferno];
    race(bench, "flame.svg", Path::new("bash"), &arguments, 20.0)
}

fn firefox(bench: &Bench, output: &str) -> Result<Row> {
    let arguments = ["import", MILLION.file, "--save-only", "-o", output];
    race(bench, output, &viewers::from_conda()?.join("samply"), &arguments, 2.0)
}

fn page(bench: &Bench, input: &Input) -> Result<String> {
    input.make(bench)?;
    Ok(bench
        .run(Tool::Recorder, &["export", "-i", input.file, "--format", "html"], Stdio::piped())?
        .stdout)
}

fn page_size(bench: &Bench, input: &Input, most: f64) -> Result<Row> {
    Ok(Row::single("MB", Target::MaxValue(most), page(bench, input)?.len() as f64 / 1e6))
}

/// Measures the slowest of six redraws of the HTML page: selecting a time range, resetting, inverting,
/// searching the inverted graph, showing the table, and choosing a function.
fn redrawing(bench: &Bench, input: &Input) -> Result<Row> {
    const SCRIPT: &str = "<script>
        const steps = [
            () => choose({ time: timeChoice([0, facts.cells >> 1]) }),
            reset,
            () => choose({ first: 'callees' }),
            () => choose({ search: '1' }),
            () => choose({ search: '', show: 'functions' }),
            () => byId('rows').querySelector('button').click(),
        ];
        const slowest = Math.max(...steps.map(step => (step(), shown.redrawMs)));
        document.documentElement.textContent = ['', slowest, ''].join('|');
        </script>";
    let (chromium, path) =
        (packages::program("chromium", "chromium")?, bench.scratch().join("page.html"));
    fs::write(&path, page(bench, input)? + SCRIPT)?;
    let slowest = |_| {
        let mut command = Command::new(&chromium);
        // Benchmarks run as root, and Chromium's sandbox does not support root.
        command.args([
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-background-networking",
        ]);
        command.args([
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--window-size=1600,1000",
            "--dump-dom",
        ]);
        command.arg(format!("--user-data-dir={}", bench.scratch().join("chromium").display()));
        let dom = String::from_utf8(command.arg(&path).output()?.stdout)?;
        Ok(dom.split('|').nth(1).context("the page gave no time")?.parse()?)
    };
    let times = (0..bench.runs.min(MAX_RUNS)).map(slowest).collect::<Result<_>>()?;
    Ok(Row {
        unit: "ms",
        target: Target::MaxValue(200.0),
        recorder: Quartiles::of(times),
        perf: None,
    })
}

/// Times `recorder export` and another tool in turn. Each has to write `output`.
fn race(
    bench: &Bench,
    output: &str,
    rival: &Path,
    arguments: &[&str],
    speedup: f64,
) -> Result<Row> {
    MILLION.make(bench)?;
    let export = ["export", "-i", MILLION.file, "-o", output];
    let commands = [(bench.program(Tool::Recorder), &export[..]), (rival, arguments)];
    let (path, mut times) = (bench.scratch().join(output), [Vec::new(), Vec::new()]);
    for _ in 0..bench.runs.min(MAX_RUNS) {
        for ((program, arguments), times) in commands.iter().zip(&mut times) {
            times.push(bench.measure(program, arguments, Stdio::null())?.wall_ms);
            ensure!(path.metadata()?.len() > 100_000, "{} wrote too little", program.display());
            fs::remove_file(&path)?;
        }
    }
    let [recorder, rival] = times.map(Quartiles::of);
    Ok(Row { unit: "ms", target: Target::MaxRatio(1.0 / speedup), recorder, perf: Some(rival) })
}

/// The CPU time of `top` itself, as it watches one busy thread. What the kernel spends on taking
/// the samples is charged to that thread.
fn top(bench: &Bench, workload: [&str; 2]) -> Result<Row> {
    let program = packages::program("tmux", "tmux")?;
    let tmux = || {
        let mut tmux = Command::new(&program);
        tmux.args(["-f", "/dev/null", "-S"])
            .arg(bench.scratch().join(format!("tmux-{}", workload[0])))
            .env("PATH", &bench.search_path);
        tmux
    };
    let start = || {
        let mut start = tmux();
        start.args(["new-session", "-d", "-x120", "-y50", "-P", "-F#{pane_pid}"]);
        start
    };
    let watched = start().args(workload).read()?;
    let watch = || -> Result<_> {
        let top = start()
            .args(["-s", "top"])
            .arg(bench.program(Tool::Recorder))
            .args(["top", "-F", "4000", "-p", &watched])
            .read()?;
        sleep(TOP_WARM_UP);
        let shares = (0..bench.runs.min(MAX_RUNS))
            .map(|_| percent_of_a_core(&top, &watched))
            .collect::<Result<_>>()?;
        let screen = tmux().args(["capture-pane", "-p", "-t", "top:"]).read()?;
        ensure!(
            screen.contains(workload[0]) || screen.contains("[k]"),
            "top does not show the workload:\n{screen}"
        );
        Ok(Quartiles::of(shares))
    };
    let shares = watch();
    tmux().arg("kill-server").run()?;
    Ok(Row { unit: "%", target: Target::MaxValue(1.0), recorder: shares?, perf: None })
}

/// Returns the CPU time of `top` as a percentage of the watched process's. Wall time would flatter
/// `top` on a busy host, where the process runs less and so yields fewer samples.
fn percent_of_a_core(top: &str, watched: &str) -> Result<f64> {
    let before = [cpu_time(top)?, cpu_time(watched)?];
    sleep(TOP_WINDOW);
    Ok(100.0 * (cpu_time(top)? - before[0]) / (cpu_time(watched)? - before[1]))
}

fn cpu_time(pid: &str) -> Result<f64> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).context("a process ended early")?;
    let run_time =
        |stats: String| Ok(stats.split(' ').next().unwrap_or_default().parse::<f64>()?);
    threads.map(|thread| run_time(fs::read_to_string(thread?.path().join("schedstat"))?)).sum()
}
