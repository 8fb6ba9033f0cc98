//! Items that a flow's source has stored.

use crate::{
    item_set::retain_item_set,
    schema::Run,
    transaction::{Command, Transaction},
    types::{Id, Problem},
};

/// Gives a flow run the item set that its source has written. It has no effect if the run already
/// has one.
pub struct AttachItemSet {
    pub flow_id: Id,
    pub item_set_id: Id,
}

impl Command for AttachItemSet {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let run = tx.read_existing_run(self.flow_id)?;
        let mut run = Run::clone(&run);
        if let Some(flow) = run.as_flow_mut()
            && flow.item_set_id.is_none()
        {
            flow.item_set_id = Some(self.item_set_id);
            flow.is_item_set_from_source = true;
            retain_item_set(tx, &mut run);
            tx.write_run(run);
        }
        Ok(())
    }
}
