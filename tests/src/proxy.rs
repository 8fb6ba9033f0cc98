//! A TCP proxy on loopback that injects network faults between a client and a server.

use std::time::Duration;

use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

/// Time for every connection task to observe a mode before the next change overwrites it.
const MODE_PROPAGATION_DELAY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum ProxyMode {
    Forwarding,
    /// Closes existing and new connections.
    Disconnected,
    /// Keeps existing and new connections open indefinitely, but never forwards their data again.
    Blackholed,
}

pub struct Proxy {
    /// The server's URL, with the proxy's address.
    pub url: String,
    mode: watch::Sender<ProxyMode>,
    /// Dropping it aborts the listener and every connection.
    _accept_task: JoinSet<()>,
}

impl Proxy {
    /// Starts a proxy to `server_url`, which has the form `SCHEME://HOST:PORT`.
    pub async fn start(server_url: &str) -> Self {
        let (scheme, server_address) = server_url.split_once("://").unwrap();
        let server_address = server_address.to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let (mode, mode_receiver) = watch::channel(ProxyMode::Forwarding);
        let mut accept_task = JoinSet::new();
        accept_task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(forward_connection(
                    client,
                    server_address.clone(),
                    mode_receiver.clone(),
                ));
            }
        });
        Self { url, mode, _accept_task: accept_task }
    }

    /// Closes existing and new connections.
    pub async fn close_connections(&self) {
        self.set_mode(ProxyMode::Disconnected).await;
    }

    /// Stops forwarding data, and leaves the connections open.
    pub async fn blackhole_traffic(&self) {
        self.set_mode(ProxyMode::Blackholed).await;
    }

    /// Forwards new connections. Blackholed connections stay blackholed.
    pub async fn resume_forwarding(&self) {
        self.set_mode(ProxyMode::Forwarding).await;
    }

    async fn set_mode(&self, mode: ProxyMode) {
        self.mode.send_replace(mode);
        tokio::time::sleep(MODE_PROPAGATION_DELAY).await;
    }
}

async fn forward_connection(
    mut client: TcpStream,
    server_address: String,
    mut mode_receiver: watch::Receiver<ProxyMode>,
) {
    let Ok(mut server) = TcpStream::connect(server_address).await else { return };
    let _ = client.set_nodelay(true);
    let _ = server.set_nodelay(true);
    let is_blackholed = tokio::select! {
        biased;
        mode = mode_receiver.wait_for(|mode| *mode != ProxyMode::Forwarding) => {
            mode.is_ok_and(|mode| *mode == ProxyMode::Blackholed)
        }
        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => false,
    };
    if is_blackholed {
        std::future::pending().await
    }
}
