"""When to record: the callbacks for trainers, `Recorder` and `DataSaver`."""
