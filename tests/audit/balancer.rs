//! nginx's stream module, as a balancer that is not ours.

use harness::{Folder, Port, Process, Run, command, connect};

pub struct Balancer {
    pub port: Port,
    _process: Process,
    _folder: Folder,
}

impl Balancer {
    /// `shared` goes in the `stream` block, and `directives` in its one `server` block.
    pub fn start(shared: &str, directives: &str) -> Self {
        let port = Port::reserve();
        let folder = Folder::new();
        let config = format!(
            "load_module /usr/lib/nginx/modules/ngx_stream_module.so;
             daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
             stream {{ {shared} server {{ listen {}; {directives} }} }}",
            port.addr()
        );
        let config = folder.write("nginx.conf", config);
        let process = command(&format!("nginx -p {} -c {config}", folder.root().display())).start();
        process.wait_for_output("nginx to listen", || connect(port.addr()).ok());
        Self {
            port,
            _process: process,
            _folder: folder,
        }
    }
}
