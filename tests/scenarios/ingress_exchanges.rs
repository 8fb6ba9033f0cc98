//! The ingress exchanges, to which other services publish, exist before the catalog lists any
//! activity.

use lapin::{
    Connection, ExchangeKind,
    options::{ConfirmSelectOptions, ExchangeDeclareOptions},
};
use runtree_core::schema::RecordKind;
use runtree_tests::{Backend, TestEnvironment, get_shared_amqp_url, run_with_timeout, wait_until};

use crate::FIXTURE_BINARY;

#[tokio::test]
async fn first_publish_after_an_activity_is_registered_is_delivered() {
    run_with_timeout(async {
        let connection =
            Connection::connect(&get_shared_amqp_url(), Default::default()).await.unwrap();
        for arguments in [
            &["worker", "--only", "cat"][..],
            &["worker", "--only", "cat", "--no-coordinator"],
            &["coordinator", "--listen", "127.0.0.1:0"],
            &["apply"],
        ] {
            let env = TestEnvironment::new(Backend::Servers, FIXTURE_BINARY).await;
            env.write_file("runtree.toml", "[activity.cat]\ncommand = ['cat']\nexternal = true");
            let channel = connection.create_channel().await.unwrap();
            channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
            let store = env.connect_store().await;
            let _process = env.spawn_cli(arguments);
            // No sleep between reads, so that the publish follows the registration within
            // milliseconds.
            while store.count_records(RecordKind::Activity).await.unwrap() == 0 {}

            let namespace = &env.client.settings().namespace;
            let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
            let name = format!("{namespace}.signal").into();
            channel
                .exchange_declare(name, ExchangeKind::Fanout, passive, Default::default())
                .await
                .unwrap();
            let exchange = format!("{namespace}.submit");
            let (options, properties) = Default::default();
            let publish =
                channel.basic_publish(exchange.into(), "cat".into(), options, b"7", properties);
            assert!(
                publish.await.unwrap().await.is_ok_and(|confirmation| confirmation.is_ack()),
                "{arguments:?}"
            );

            let _coordinator = env.spawn_cli(&["coordinator", "--listen", "127.0.0.1:0"]);
            wait_until("the run exists", async || env.list_runs().await.len() == 1).await;
        }
    })
    .await;
}
