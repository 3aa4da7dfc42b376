//! What the `hf-hub` crate does not do, and zoo therefore does by hand. docs/hub.md has the table.
//!
//! Each test asserts a gap. When a newer `hf-hub` makes one fail, some of `src/hub` can go.

#![cfg(feature = "hub")]

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};

use futures_util::TryStreamExt;
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFClientBuilder, HFError, HFRepository, RepoTypeModel};

const COMMIT: &str = "c0ffee0000000000000000000000000000000000";
/// What git calls a file that holds `hello`.
const BLOB: &str = "b6fc4c620b67d95f953a5c1c1230aaab5db5a1b0";

/// A server on loopback. It keeps the head of each request, in lower case.
struct Server {
    url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// `answer` gives a status with any headers, and a body.
    fn new(answer: impl Fn(&str) -> (String, &'static str) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request =
                    lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n").to_lowercase();
                let (head, body) = answer(&request);
                let length = body.len();
                let body = if request.starts_with("head") { "" } else { body };
                requests.lock().unwrap().push(request);
                let _ = write!(
                    stream,
                    "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
                );
            }
        });
        server
    }

    fn count(&self, words: &str) -> usize {
        self.requests.lock().unwrap().iter().filter(|request| request.contains(words)).count()
    }

    fn client(&self) -> HFClientBuilder {
        HFClient::builder().endpoint(&self.url).retry_max_attempts(0)
    }

    fn model(&self) -> HFRepository<RepoTypeModel> {
        self.client().token("secret").cache_dir("cache").build().unwrap().model("lab", "model")
    }
}

fn found(etag: &str) -> String {
    format!("200 OK\r\netag: {etag}\r\nx-repo-commit: {COMMIT}")
}

async fn download(model: HFRepository<RepoTypeModel>) -> Result<String, HFError> {
    Ok(std::fs::read_to_string(model.download_file().filename("a").send().await?)?)
}

async fn list(server: &Server) -> Vec<RepoTreeEntry> {
    server.model().list_tree().send().unwrap().try_collect().await.unwrap()
}

/// Runs the calling test again in an empty folder, with these variables and no others.
fn alone(variables: &[(&str, &str)], test: impl Future<Output = ()>) {
    if std::env::var_os("ALONE").is_some() {
        return tokio::runtime::Runtime::new().unwrap().block_on(test);
    }
    let name = std::any::type_name_of_val(&test).split("::").nth(1).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", name]).current_dir(&folder).env_clear();
    command.env("ALONE", "1").env("HOME", folder.path()).envs(variables.iter().copied());
    let report = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(report.contains(" 1 passed"), "{report}");
}

#[test]
fn variables_mean_other_things() {
    let variables = [
        ("HF_TOKEN", "secret"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0"),
        ("HF_HOME", "~/home"),
        ("HF_HUB_OFFLINE", "1"),
        ("HF_HUB_DISABLE_XET", "1"),
    ];
    alone(&variables, async {
        let hub = Server::new(|_| (format!("{}\r\nx-xet-hash: {BLOB}", found(BLOB)), "hello"));
        let client = hub.client().build().unwrap();
        assert!(client.cache_dir().starts_with("~"));
        download(client.model("lab", "model")).await.unwrap_err();
        assert_eq!(hub.count("xet-read-token"), 1);
        assert_eq!(hub.count("secret"), 0);
    });
}

#[test]
fn a_listing_has_no_sha256() {
    alone(&[], async {
        let tree =
            r#"[{"type":"file","path":"a","size":5,"oid":"12","lfs":{"oid":"34","size":5,"pointerSize":9}}]"#;
        let entries = list(&Server::new(move |_| ("200 OK".into(), tree))).await;
        let [RepoTreeEntry::File { lfs: Some(lfs), .. }] = &entries[..] else { panic!("{entries:?}") };
        assert_eq!(lfs.sha256, None);
    });
}

#[test]
fn the_token_reaches_other_servers() {
    alone(&[], async {
        let other = Server::new(|request| match request.starts_with("get /first") {
            true => ("302 Found\r\nlocation: /second".into(), ""),
            false => ("200 OK".into(), "[]"),
        });
        let link = format!("200 OK\r\nlink: <{}/page>; rel=\"next\"", other.url);
        list(&Server::new(move |_| (link.clone(), r#"[{"type":"directory","path":"a","oid":"12"}]"#))).await;
        assert_eq!(other.count("secret"), 1);
        let redirect = format!("302 Found\r\nlocation: {}/first", other.url);
        list(&Server::new(move |_| (redirect.clone(), ""))).await;
        assert_eq!(other.count("secret"), 2);
    });
}

#[test]
fn the_wait_of_a_rate_limit_is_lost() {
    alone(&[], async {
        let hub = Server::new(|_| ("429 Too Many Requests\r\nratelimit: \"api\";r=0;t=55".into(), ""));
        let refusal = hub.model().info().send().await.unwrap_err();
        assert!(matches!(refusal, HFError::RateLimited { retry_after: None, .. }), "{refusal:?}");
    });
}

#[test]
fn the_cache_takes_an_error_page_for_the_file() {
    alone(&[], async {
        let hub = Server::new(|request| match request.starts_with("head") {
            true => (found(BLOB), "hello"),
            false => ("503 Service Unavailable".into(), "try later"),
        });
        assert_eq!(download(hub.model()).await.unwrap(), "try later");
    });
}

#[test]
fn a_partial_file_is_shared_and_not_resumed() {
    alone(&[], async {
        let hub = Server::new(|_| (found(BLOB), "hello"));
        std::fs::create_dir_all("cache/models--lab--model/blobs").unwrap();
        let partial = format!("cache/models--lab--model/blobs/{BLOB}.incomplete");
        std::fs::write(&partial, "hel").unwrap();
        let mut other_node = std::fs::File::options().append(true).open(&partial).unwrap();
        download(hub.model()).await.unwrap();
        assert_eq!(hub.count("range:"), 0);
        other_node.write_all(b"lo").unwrap();
        assert_eq!(download(hub.model()).await.unwrap(), "hellolo");
    });
}

#[test]
fn a_header_becomes_a_path() {
    alone(&[], async {
        let _ = download(Server::new(|_| (found("../../../escaped"), "hello")).model()).await;
        assert!(std::fs::exists("escaped").unwrap());
    });
}

#[test]
fn the_first_request_bypasses_the_given_client() {
    alone(&[], async {
        let hub = Server::new(|_| (found(BLOB), "hello"));
        let ours = reqwest::Client::builder().user_agent("ours").build().unwrap();
        download(hub.client().client(ours).build().unwrap().model("lab", "model")).await.unwrap();
        assert_eq!((hub.count("/resolve/"), hub.count("user-agent: ours")), (2, 1));
    });
}

#[test]
fn a_range_takes_two_requests_and_is_not_checked() {
    alone(&[], async {
        let hub = Server::new(|_| (found(BLOB), "hello"));
        let bytes = hub.model().download_file_to_bytes().filename("a").range(3..5).send().await.unwrap();
        assert_eq!(hub.count("/resolve/"), 2);
        assert_eq!(&bytes[..], b"hello");
    });
}
