//! The test server's HTTP routes.
//!
//! | Path | Answer |
//! |---|---|
//! | `/` | the line `HOSTNAME CLIENT_IP` |
//! | `/on/NAME`, `/off/NAME`, `/check/NAME` | sets a switch; 200 while it is on, else 503 |
//! | `/status/CODE`, `/redirect?LOCATION`, `/sleep/SECONDS`, `/bytes/COUNT`, `/endless` | what the name says |
//! | `/requests` | a JSON list of the requests so far: `seconds` since the start, `uri` and `headers` |

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::body::Body;
use axum::extract::{ConnectInfo, Path, RawQuery, Request, State};
use axum::http::StatusCode;
use axum::middleware::map_request;
use axum::response::Redirect;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Map, Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;

use crate::switches::{self, Switches};
use crate::{HTTP_PORT, HTTPS_PORT, address, greeting};

pub(crate) async fn serve(switches: Switches) -> Result<()> {
    let service = routes(switches).into_make_service_with_connect_info::<SocketAddr>();
    let plain = TcpListener::bind(address(HTTP_PORT)).await?;
    let secure = TcpListener::bind(address(HTTPS_PORT)).await?;
    tokio::select! {
        result = axum::serve(plain, service) => Ok(result?),
        result = terminate_tls(secure) => result,
    }
}

fn routes(switches: Switches) -> Router {
    let start = Instant::now();
    let log = Arc::new(Mutex::new(Vec::new()));
    let reader = log.clone();
    let record = move |request: Request| {
        log.lock()
            .expect("no panic under the lock")
            .push(describe(&request, start));
        async { request }
    };
    let endless = || futures::stream::repeat(Ok::<_, Infallible>([b'x'; 4096].as_slice()));
    Router::new()
        .route("/", get(async |ConnectInfo(client)| greeting(client)))
        .route("/on/{name}", get(async |State(switches), Path(name)| set(switches, name, true).await))
        .route("/off/{name}", get(async |State(switches), Path(name)| set(switches, name, false).await))
        .route("/check/{name}", get(async |Path(name): Path<String>| status(switches::file(&name).exists())))
        .route("/status/{code}", get(async |Path(code)| StatusCode::from_u16(code).unwrap_or(StatusCode::BAD_REQUEST)))
        .route("/redirect", get(async |RawQuery(to): RawQuery| Redirect::temporary(&to.unwrap_or_default())))
        .route("/sleep/{seconds}", get(async |Path(seconds)| tokio::time::sleep(Duration::from_secs(seconds)).await))
        .route("/bytes/{count}", get(async |Path(count)| "x".repeat(count)))
        .route("/endless", get(move || async move { Body::from_stream(endless()) }))
        .layer(map_request(record))
        .route("/requests", get(move || async move { Json(reader.lock().expect("no panic under the lock").clone()) }))
        .with_state(switches)
}

fn describe(request: &Request, start: Instant) -> Value {
    let headers: Map<_, _> = request
        .headers()
        .iter()
        .map(|(name, value)| (name.to_string(), json!(value.to_str().ok())))
        .collect();
    json!({"seconds": start.elapsed().as_secs_f64(), "uri": request.uri().to_string(), "headers": headers})
}

fn status(good: bool) -> StatusCode {
    if good {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}

async fn set(switches: Switches, name: String, on: bool) -> StatusCode {
    status(switches.set(&name, on).await.is_ok())
}

/// Passes HTTPS on to the plain port, under a certificate that no one trusts.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, which a test server does not need"
)]
async fn terminate_tls(listener: TcpListener) -> Result<()> {
    let identity = rcgen::generate_simple_self_signed(["testserver".to_owned()])?;
    let chain = vec![identity.cert.der().clone()];
    let key = identity.signing_key.into();
    let config = ServerConfig::builder_with_provider(Arc::new(ring::default_provider()));
    let config = config
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    let acceptor = TlsAcceptor::from(Arc::new(config));
    loop {
        let handshake = acceptor.accept(listener.accept().await?.0);
        tokio::spawn(async move {
            let mut plain = TcpStream::connect(("127.0.0.1", address(HTTP_PORT).port())).await?;
            tokio::io::copy_bidirectional(&mut handshake.await?, &mut plain).await
        });
    }
}
