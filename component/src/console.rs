//! The socket on which a daemon answers its operator: a question as a line of JSON, and a report in return.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use clap::{Arg, ArgMatches, Command};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::Tasks;
use crate::report::{Report, output_flag};

const LONGEST_QUESTION: u64 = 4096;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Deserialize, Serialize)]
pub struct Question {
    /// The name of the subcommand.
    pub topic: String,
    pub subject: String,
}

/// An error is for a question that has no answer, such as one about a pod that is not here.
pub type Answer = Result<Report, String>;

/// The answer of a daemon that is older than the program that asks.
pub fn unknown(topic: &str) -> Answer {
    Err(format!("the running daemon does not know {topic:?}"))
}

/// A subcommand that asks the running daemon.
pub fn question(
    topic: &'static str,
    about: &'static str,
    subject: Option<&'static str>,
) -> Command {
    let subject = subject.map(|name| Arg::new("subject").value_name(name).required(true));
    Command::new(topic)
        .about(about)
        .args(subject)
        .arg(output_flag())
}

/// Every daemon answers this one.
pub fn log_level_question() -> Command {
    question(
        "log-level",
        "Set the running daemon's verbosity, as --v does, until it restarts",
        Some("NUMBER"),
    )
}

pub fn ask(socket: &str, topic: &str, flags: &ArgMatches) -> io::Result<Report> {
    let subject = flags
        .try_get_one::<String>("subject")
        .ok()
        .flatten()
        .cloned()
        .unwrap_or_default();
    let exchange = || -> io::Result<Answer> {
        let mut daemon = UnixStream::connect(socket)?;
        daemon.set_read_timeout(Some(PATIENCE))?;
        writeln!(
            daemon,
            "{}",
            serde_json::to_string(&Question {
                topic: topic.to_owned(),
                subject
            })?
        )?;
        Ok(serde_json::from_reader(io::BufReader::new(daemon))?)
    };
    let unreachable = |error| {
        format!("cannot ask the daemon at {socket}, which takes root and a running daemon: {error}")
    };
    exchange()
        .map_err(unreachable)
        .flatten()
        .map_err(io::Error::other)
}

/// A daemon that cannot have the socket does its work without.
pub fn serve<F: Future<Output = Answer> + Send>(
    tasks: &Tasks,
    socket: &str,
    answer: impl Fn(Question) -> F + Clone + Send + 'static,
) {
    let listener = match crate::socket::listen(Path::new(socket)) {
        Ok(listener) => listener,
        Err(error) => {
            return tracing::warn!(socket, %error, "cannot listen for an operator's questions");
        }
    };
    let converse = move |mut operator: tokio::net::UnixStream| {
        let answer = answer.clone();
        async move {
            let mut line = String::new();
            BufReader::new((&mut operator).take(LONGEST_QUESTION))
                .read_line(&mut line)
                .await?;
            let question: Question = serde_json::from_str(&line)?;
            let answer = if question.topic == "log-level" {
                set_log_level(&question.subject)
            } else {
                answer(question).await
            };
            operator.write_all(&serde_json::to_vec(&answer)?).await
        }
    };
    tasks.spawn("console", crate::socket::serve(listener, converse));
}

fn set_log_level(level: &str) -> Answer {
    crate::logging::set_verbosity(
        level
            .parse()
            .map_err(|_| format!("the level {level:?} is not a whole number"))?,
    );
    Ok(Report {
        is_well: true,
        summary: format!("The verbosity is now {level}."),
        tables: Vec::new(),
    })
}
