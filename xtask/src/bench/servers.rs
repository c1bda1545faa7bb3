//! Real servers to sample. They listen on loopback, or on a Unix socket in a temporary folder.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::harness::Bench;
use crate::shell::Run;

pub struct Server {
    process: Child,
    /// The start of the command line of the server's load generator.
    pub client: String,
    _data: Option<TempDir>,
}

pub fn postgresql_programs() -> Result<PathBuf> {
    let version =
        fs::read_dir("/usr/lib/postgresql")?.last().context("PostgreSQL is missing")??;
    Ok(version.path().join("bin"))
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.process), Signal::INT);
        let _ = self.process.wait();
    }
}

impl Server {
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn redis(bench: &Bench) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]);
        let process = command.current_dir(bench.scratch()).stdout(Stdio::piped()).spawn()?;
        let client = format!("redis-benchmark -h 127.0.0.1 -p {port} --csv");
        let mut server = Self { process, client, _data: None };
        let mut log = BufReader::new(server.process.stdout.as_mut().context("no log")?).lines();
        log.find(|line| line.as_ref().is_ok_and(|line| line.contains("Ready to accept")))
            .context("redis-server did not start")??;
        Ok(server)
    }

    /// Starts PostgreSQL with pgbench's tables. It runs as `nobody`, since it refuses root and
    /// needs a user that has a name.
    pub fn postgresql() -> Result<Self> {
        let programs = postgresql_programs()?;
        let data = tempfile::tempdir()?;
        Command::new("chown").arg("nobody").arg(data.path()).run()?;
        let (folder, programs) = (data.path().display().to_string(), programs.display());
        let line = |words: &str| {
            format!(
                "setpriv --reuid=nobody --regid=65534 --clear-groups env -C / PGHOST={folder} {programs}/{words}"
            )
        };
        let command = |words: &str| {
            let mut command = Command::new("env");
            command.args(line(words).split(' ')).stdout(Stdio::null()).stderr(Stdio::null());
            command
        };
        command(&format!("initdb --no-sync {folder}")).run()?;
        let process =
            command(&format!("postgres -D {folder} -k {folder} -F --listen_addresses=")).spawn()?;
        let server = Self { process, client: line("pgbench postgres"), _data: Some(data) };
        let is_up = |_| {
            thread::sleep(Duration::from_millis(100));
            command("pg_isready").run().is_ok()
        };
        ensure!((0..100).any(is_up), "PostgreSQL did not start");
        command("pgbench -i -q postgres").run()?;
        Ok(server)
    }
}
