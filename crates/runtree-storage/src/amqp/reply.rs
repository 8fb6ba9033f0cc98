//! Implements [`ReplySender`] on RabbitMQ.

use async_trait::async_trait;
use lapin::{BasicProperties, types::ShortString};
use runtree_core::{Code, ReplyTo};

use super::{Amqp, connection::Route};
use crate::{
    Result, ingress::PERSISTENT_DELIVERY_MODE, reply::ReplySender, schema::amqp::is_reserved_name,
};

#[async_trait]
impl ReplySender for Amqp {
    fn check_reply_queue(&self, queue_name: &str) -> Result<()> {
        // Other names in the namespace are valid, because a user whose permissions cover only that
        // prefix can declare no other queue.
        if is_reserved_name(&self.namespace, queue_name) {
            return Err(Code::InvalidInput.with_message(format!(
                "reply_to must not name one of runtree's own queues, got {queue_name:?}"
            )));
        }
        Ok(())
    }

    async fn send_reply(&self, recipient: &ReplyTo, content_type: &str, body: &[u8]) -> Result<()> {
        // Release 0.1.0 stored runs and items without this check. Returning `Ok` ends the retries.
        if let Err(error) = self.check_reply_queue(&recipient.queue) {
            tracing::warn!("a reply is dropped: {error}");
            return Ok(());
        }
        let mut properties = BasicProperties::default()
            .with_delivery_mode(PERSISTENT_DELIVERY_MODE)
            .with_content_type(content_type.into());
        if let Some(correlation_id) = &recipient.correlation_id
            && let Ok(correlation_id) = ShortString::try_new(correlation_id)
        {
            properties = properties.with_correlation_id(correlation_id);
        }

        let connection = self.get_publisher_connection().await?;
        let channel = connection.get_reply_channel().await?;
        let route = Route::to_queue(&recipient.queue);
        let confirm = connection.publish_with_properties(&channel, route, body, properties).await?;
        if connection.run_call(confirm).await?.is_nack() {
            connection.discard_channel(&channel).await;
            return Err(Code::OverLimit.with_message(format!(
                "the queue {:?} refused a reply; it may be full, or have lost its leader",
                recipient.queue
            )));
        }
        Ok(())
    }
}
