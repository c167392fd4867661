import pytest

import ratioflax as rf


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "Did you mean 'train.steps'"),
        ("trian.steps=5", "Did you mean 'train'"),
        ("train.steps=0", "train.steps"),
        ("train.steps=true", "train.steps"),
        ("train.steps", "KEY=VALUE"),
        ("data.test=0.95", "no examples to train on"),
        ("data.target=null", "data.target=COLUMN"),
        ("data.test=1.5", "a fraction between 0 and 1"),
        ("data.skip_rows=99999999999999999999", "data.skip_rows"),
        ("data.split=latest", "time: COLUMN"),
        ("data.split.tim=date", "Did you mean 'data.split.time'"),
        ("data.path=fields.npz", "data.target is for a table"),
        ("imports=absent", "imports: can't import"),
        ("metrics=mapee", "'mape'"),
        ("metrics=absent:peak", "metrics.peak: can't import"),
        ("train.hooks=math:pi", "not one"),
        ("train.init_only=head/*", "needs train.init_from"),
        ("objective.a.function=absent:residual", "objective.a.function: can't import"),
        ("objective.a={name: lpre, weight: -1}", "objective.a.weight"),
        ("loss.weight=2", "a term of `objective`"),
        ("quantiles=[0, 1]", "quantiles"),
        ("loss.name=hubr_log", "Did you mean 'huber_log'"),
        ("loss.alpha=0.5", "> 1"),
        ("loss.alpha=[2, 3]", "can't be lists"),
        ("model.widht=3", "'width'"),
        ("model.width=0", "model.width"),
        ("model.name=pathlib:Path", "Linen or NNX module class"),
        ("model.name=absent:Model", "can't import"),
        ("optimizer.name=adamm", "'adam'"),
        ("optimizer.b11=0.9", "'b1'"),
        ("optimizer.b1=high", "fails to update"),
        ("optimizer.learning_rate=-1", "> 0"),
        ("optimizer.weight_decay=.inf", "finite"),
        ("optimizer.learning_rate={name: linear_schedule}", "init_value"),
        ("parallel.processes=2", "must be set together"),
        ("model.name=[1]", "model.name"),
        ("loss=jax.numpy:negative", "must be in `objective`"),
    ],
)
def test_train_rejects_invalid_config_before_reading_data(override, message):
    with pytest.raises(rf.ConfigError, match=message):
        rf.train(None, "data.path=absent.csv", "data.target=price", override)


@pytest.mark.parametrize("data", ["data.path=absent.npz", "data.source=absent:batches"])
def test_train_rejects_refit_without_table(data):
    with pytest.raises(rf.ConfigError, match=r"train\.refit is for a table"):
        rf.train(None, data, "train.refit=true")
