//! `recorder serve`: profiles of a window, over HTTP.
//!
//! One thread talks to clients and another makes their profiles. Neither holds the window for longer
//! than it takes to copy its newest part, so no client can make the recording wait.

mod access;
mod connections;
mod members;
mod metrics;
mod query;
mod render;
mod reply;
mod site;
mod targets;
mod token;

use std::net::{SocketAddr, TcpListener};
use std::thread;

use anyhow::{Context, Result};
use log::info;

pub use access::Access;
use site::Site;

use crate::host::limits;
use crate::host::sockets::SocketTable;
use crate::output::window::{Size, Window};
use crate::plan::Purpose;
use crate::plan::options::Options;
use crate::record::{self, Ending};

/// Besides those of connections: for binaries and /proc.
const SPARE_DESCRIPTORS: usize = 64;

pub fn serve(
    mut options: Options,
    size: Size,
    address: SocketAddr,
    access: Access,
) -> Result<Ending> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
    let window = Window::new(size);
    options.purpose = Purpose::Window;
    record::keep_filled(&window, options, || start(listener, window.clone(), access))
}

/// The threads end with the process.
fn start(listener: TcpListener, window: Window, access: Access) -> Result<()> {
    limits::reserve_descriptors(connections::MAX_OPEN + SPARE_DESCRIPTORS)?;
    let (address, runtime) = (listener.local_addr()?, record::runtime()?);
    listener.set_nonblocking(true)?;
    connections::probe_idle_clients(&listener)?;
    let sockets = SocketTable::that_shows(address);
    let entered = runtime.enter();
    let listener = tokio::net::TcpListener::from_std(listener)?;
    drop(entered);
    let (orders, taken) = std::sync::mpsc::channel();
    let site = Site::new(window.clone(), access, orders);
    spawn("recorder-render", move || render::fill_orders(&window, &taken))?;
    spawn("recorder-http", move || {
        tokio::task::LocalSet::new()
            .block_on(&runtime, connections::accept_all(listener, sockets, site));
    })?;
    info!("serving profiles at http://{address}/");
    Ok(())
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    thread.map(drop).context("cannot start a thread; check `ulimit -u`")
}
