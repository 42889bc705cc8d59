//! A real nginx, private to one test.

use std::net::SocketAddr;

use crate::command::{Run, command};
use crate::folder::Folder;
use crate::pki::Identity;
use crate::port::Port;
use crate::process::Process;
use crate::stream::connect;

pub struct Nginx {
    pub process: Process,
    /// Its document root.
    pub folder: Folder,
    port: Port,
}

impl Nginx {
    /// Plain HTTP. `directives` go in its one `server` block: `return 200 hello;`.
    #[track_caller]
    pub fn plain(directives: &str) -> Self {
        Self::start("", directives)
    }

    /// HTTP/2 and HTTP/1.1 over TLS 1.3 and 1.2.
    #[track_caller]
    pub fn tls(identity: &Identity, directives: &str) -> Self {
        Self::tls_with("http2", identity, directives)
    }

    /// TLS, with other parameters on its `listen` line, such as `proxy_protocol`.
    #[track_caller]
    pub fn tls_with(listen: &str, identity: &Identity, directives: &str) -> Self {
        let Identity { cert, key, .. } = identity;
        Self::start(
            &format!("ssl {listen}"),
            &format!("ssl_certificate {cert}; ssl_certificate_key {key}; {directives}"),
        )
    }

    #[track_caller]
    pub fn start(listen: &str, directives: &str) -> Self {
        let (port, folder) = (Port::reserve(), Folder::new());
        let (addr, root) = (port.addr(), folder.root().display());
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; error_log stderr;
             events {{ worker_connections 1000; }}
             http {{
                 access_log off; keepalive_requests 100000000; ssl_protocols TLSv1.2 TLSv1.3;
                 client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
                 uwsgi_temp_path tmp; scgi_temp_path tmp;
                 server {{ listen {addr} {listen}; root {root}; {directives} }}
             }}"
        );
        let config = folder.write("nginx.conf", config);
        let process = command(&format!("nginx -p {root} -c {config}")).start();
        process.wait_for_output("nginx to listen", || connect(addr).ok());
        Self {
            process,
            folder,
            port,
        }
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }
}
