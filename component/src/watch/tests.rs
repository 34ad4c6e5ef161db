use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::client::Body;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::*;

/// When each request came, in seconds, and its query.
type Requests = Arc<Mutex<Vec<(f64, String)>>>;

/// A server that answers each query with a status and a body, or never.
fn server(
    answer: impl Fn(&str) -> Option<(u16, String)> + Send + 'static,
) -> (ClientHandle, Requests) {
    let requests = Requests::default();
    let start = Instant::now();
    let record = requests.clone();
    let serve = move |request: Request<Body>| {
        let query = request.uri().query().unwrap().to_owned();
        let answer = answer(&query);
        let time = start.elapsed().as_secs_f64();
        record.lock().unwrap().push((time, query));
        async move {
            let Some((status, body)) = answer else {
                return std::future::pending().await;
            };
            let answer = Response::builder().status(status);
            Ok::<_, Infallible>(answer.body(Body::from(body.into_bytes())).unwrap())
        }
    };
    let client = kube::Client::new(tower::service_fn(serve), "default");
    (ClientHandle::fixed(client), requests)
}

fn object(name: &str, version: u32, data: Value) -> Value {
    let metadata = json!({"name": name, "namespace": "n", "resourceVersion": version.to_string()});
    json!({"metadata": metadata, "data": data})
}

fn page(items: &[Value], next: &str) -> Option<(u16, String)> {
    let metadata = json!({"resourceVersion": "10", "continue": next});
    Some((
        200,
        json!({"metadata": metadata, "items": items}).to_string(),
    ))
}

fn events(changes: &[(&str, Value)]) -> Option<(u16, String)> {
    let line = |(change, object): &(&str, Value)| {
        format!("{}\n", json!({"type": change, "object": object}))
    };
    Some((200, changes.iter().map(line).collect()))
}

/// The events that a watch yields within `seconds`, each as a short string.
async fn run(watch: &mut BoxStream<'static, Event<ConfigMap>>, seconds: u64) -> Vec<String> {
    let mut seen = Vec::new();
    let collect = async {
        while let Some(event) = watch.next().await {
            seen.push(match event {
                Event::Init => "[".to_owned(),
                Event::InitDone => "]".to_owned(),
                Event::InitApply(object) | Event::Apply(object) => object.metadata.name.unwrap(),
                Event::Delete(object) => format!("-{}", object.name.unwrap()),
                Event::Undecodable(object) => format!("?{}", object.name.unwrap()),
            });
        }
    };
    let never_ends = timeout(Duration::from_secs(seconds), collect).await;
    assert!(never_ends.is_err());
    seen
}

fn times(requests: &Requests, is_counted: impl Fn(&str) -> bool) -> Vec<f64> {
    let requests = requests.lock().unwrap();
    let counted = requests.iter().filter(|(_, query)| is_counted(query));
    counted.map(|(time, _)| *time).collect()
}

fn is_watch(query: &str) -> bool {
    query.contains("watch=true")
}

fn is_in_metric(name: &str) -> bool {
    let text = prometheus::TextEncoder::new().encode_to_string(&prometheus::gather());
    text.unwrap().contains(&format!(
        r#"rest_client_unreadable_objects{{kind="ConfigMap",name="{name}",namespace="n"}} 1"#
    ))
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_object_is_reported_and_does_not_affect_others() {
    let good = |name, version| object(name, version, json!({}));
    let bad = |name, version| object(name, version, json!(["no", "map"]));
    let (connection, _) = server(move |query| match query {
        _ if query.contains("resourceVersion=10") => events(&[
            ("MODIFIED", good("mended", 11)),
            ("DELETED", bad("deleted", 12)),
            ("ADDED", bad("new", 13)),
            ("ADDED", good("last", 14)),
        ]),
        _ if is_watch(query) => None,
        _ if query.contains("continue=more") => page(&[bad("deleted", 3), good("b", 4)], ""),
        _ => page(&[good("a", 1), bad("mended", 2)], "more"),
    });
    let mut watch = all(connection, Selector::default());
    assert_eq!(
        run(&mut watch, 5).await.join(" "),
        "[ a ?mended ?deleted b ] mended -deleted ?new last"
    );
    assert_eq!(
        ["mended", "deleted", "new"].map(is_in_metric),
        [false, false, true]
    );
    drop(watch);
    assert!(!is_in_metric("new"));
}

#[tokio::test(start_paused = true)]
async fn a_named_object_is_absent_only_if_the_server_says_so() {
    let first = async |items: Vec<Value>| {
        let (connection, _) = server(move |query| page(&items, "").filter(|_| !is_watch(query)));
        let mut versions = named::<ConfigMap>(connection, Some("n"), "one");
        let first = versions.next().await.unwrap();
        let no_more = timeout(Duration::from_secs(5), versions.next()).await;
        assert!(no_more.is_err());
        first.map(|object| object.is_some())
    };
    assert_eq!(first(vec![]).await, Ok(false));
    assert_eq!(first(vec![object("one", 1, json!({}))]).await, Ok(true));
    assert!(first(vec![object("one", 1, json!(1))]).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_watch_resumes_after_an_outage_of_minutes_within_five_seconds() {
    let start = Instant::now();
    let (connection, requests) = server(move |query| match query {
        _ if !is_watch(query) => page(&[], ""),
        _ if query.contains("resourceVersion=10") => events(&[
            ("ADDED", object("a", 11, json!({}))),
            ("BOOKMARK", json!({"metadata": {"resourceVersion": "20"}})),
        ]),
        _ if start.elapsed().as_secs() < 600 => Some((503, "unavailable".to_owned())),
        _ if query.contains("resourceVersion=20") => {
            events(&[("ADDED", object("b", 21, json!({})))])
        }
        _ => None,
    });
    let seen = run(&mut all(connection, Selector::default()), 605).await;
    assert_eq!(seen.join(" "), "[ ] a b");
    assert!(times(&requests, is_watch).len() < 170);
}

#[tokio::test(start_paused = true)]
async fn repeated_relists_back_off() {
    let second_page_fails: fn(&str) -> _ = |query| match query {
        _ if query.contains("continue") => Some((500, "broken".to_owned())),
        _ => page(&[object("a", 1, json!({}))], "more"),
    };
    let history_is_gone: fn(&str) -> _ = |query| match query {
        _ if is_watch(query) => events(&[("ERROR", json!({"code": 410}))]),
        _ => page(&[object("a", 1, json!({}))], ""),
    };
    for answer in [second_page_fails, history_is_gone] {
        let (connection, requests) = server(answer);
        run(&mut all(connection, Selector::default()), 300).await;
        let lists = times(&requests, |query| {
            !is_watch(query) && !query.contains("continue")
        });
        assert!((12..=20).contains(&lists.len()), "{lists:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_that_hangs_is_retried() {
    let start = Instant::now();
    let (connection, _) = server(move |query| {
        page(&[], "").filter(|_| !is_watch(query) && !start.elapsed().is_zero())
    });
    let seen = run(&mut all(connection, Selector::default()), 61).await;
    assert_eq!(seen.join(" "), "[ [ ]");
}

#[tokio::test(start_paused = true)]
async fn a_watch_lasts_as_long_as_upstreams_and_keeps_its_selector() {
    let (connection, requests) = server(|query| page(&[], "").filter(|_| !query.contains("watch")));
    run(&mut all(connection, Selector::by_labels("a!=b&c")), 1).await;
    let query = requests.lock().unwrap()[1].1.clone();
    let (seconds, rest) = query["watch=true&timeoutSeconds=".len()..].split_at(3);
    assert!((300..600).contains(&seconds.parse::<u32>().unwrap()));
    assert_eq!(
        rest,
        "&labelSelector=a%21%3Db%26c&allowWatchBookmarks=true&resourceVersion=10"
    );
}
