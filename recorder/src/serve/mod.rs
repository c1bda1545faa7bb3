//! `recorder serve`: serves profiles of the window over HTTP. A "collector" is a client that
//! scrapes them regularly, such as Pyroscope or Parca.
//!
//! One thread talks to clients, and another renders their profiles. Neither locks the window for
//! longer than it takes to copy the open segment, so no client can make the recording wait.

mod access;
mod connections;
mod error_page;
mod handler;
mod members;
mod metrics;
mod query;
mod render;
mod reply;
mod targets;
mod times;
mod token;

use std::net::{SocketAddr, TcpListener};
use std::thread;

use anyhow::{Context, Result};
use log::info;

pub use access::Access;
use handler::Handler;

use crate::host::limits;
use crate::host::sockets::SocketTable;
use crate::output::window::{Size, Window};
use crate::plan::Purpose;
use crate::plan::options::Options;
use crate::record::{self, ProcessExit};

/// File descriptors for binaries and /proc, in addition to those for connections.
const SPARE_DESCRIPTORS: usize = 64;

pub fn serve(
    mut options: Options,
    size: Size,
    address: SocketAddr,
    access: Access,
) -> Result<ProcessExit> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
    let window = Window::new(size);
    options.purpose = Purpose::Window;
    record::record_into_window(&window, options, || start(listener, window.clone(), access))
}

/// Starts the HTTP thread and the render thread. They run until the process exits.
fn start(listener: TcpListener, window: Window, access: Access) -> Result<()> {
    limits::reserve_descriptors(connections::MAX_OPEN + SPARE_DESCRIPTORS)?;
    let address = listener.local_addr()?;
    let runtime = record::runtime()?;
    listener.set_nonblocking(true)?;
    connections::enable_keepalive(&listener)?;
    let sockets = SocketTable::for_listener(address);
    let entered = runtime.enter();
    let listener = tokio::net::TcpListener::from_std(listener)?;
    drop(entered);
    let (jobs, job_receiver) = std::sync::mpsc::channel();
    let handler = Handler::new(window.clone(), access, jobs);
    spawn("recorder-render", move || render::run_jobs(&window, &job_receiver))?;
    spawn("recorder-http", move || {
        tokio::task::LocalSet::new()
            .block_on(&runtime, connections::accept_all(listener, sockets, handler));
    })?;
    info!("serving profiles at http://{address}/");
    Ok(())
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    thread.map(drop).context("cannot start a thread; check `ulimit -u`")
}
