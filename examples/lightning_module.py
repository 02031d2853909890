"""Lightning, with the plugin in place of precision="16-mixed"."""

import lightning
import torch
from data import load

from autoprec import AutoPrecPrecision


class Summarizer(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model.train()

    def training_step(self, batch: dict[str, torch.Tensor], index: int) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


model, dataset = load()
trainer = lightning.Trainer(
    plugins=[AutoPrecPrecision("16-mixed")],
    max_epochs=1,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    default_root_dir="runs/lightning",
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Summarizer(model), torch.utils.data.DataLoader(dataset, batch_size=4))
print(f"final loss {trainer.callback_metrics['loss']:.3f}")
