"""The private names of clients of remote services."""

from ddp_notebook._internals.lookup import Name

_DIVERTING = "diverting remote writes"
MAKE_FILE_SYSTEM = Name("fsspec.spec:_Cached.__call__", _DIVERTING)
AWS_CALL = Name("botocore.client:BaseClient._make_api_call", _DIVERTING)
AWS_ASYNC_CALL = Name("aiobotocore.client:AioBaseClient._make_api_call", _DIVERTING)
AWS_USES_CRT = Name("boto3.s3.transfer:_should_use_crt", optional=True)
HUB_COMMITS_WITH_XET = Name("huggingface_hub._commit_api:is_xet_available", optional=True)
HUB_UPLOADS_WITH_XET = Name("huggingface_hub.hf_api:is_xet_available", optional=True)
HUB_FILES_FOLDER = Name("huggingface_hub.file_download:repo_folder_name", _DIVERTING)
HUB_SNAPSHOTS_FOLDER = Name("huggingface_hub._snapshot_download:repo_folder_name", _DIVERTING)
HUB_CHANGE_BUCKET = Name("huggingface_hub.hf_api:HfApi._batch_bucket_files", optional=True)
XET_UPLOAD = Name("hf_xet:XetSession.new_upload_commit", optional=True)
MLFLOW_TRACKING_STORE = Name("mlflow.tracking._tracking_service.registry:TrackingStoreRegistry.get_store", _DIVERTING)
MLFLOW_REGISTRY = Name("mlflow.tracking._model_registry.registry:ModelRegistryStoreRegistry.get_store", _DIVERTING)
MLFLOW_ARTIFACTS = Name(
    "mlflow.store.artifact.artifact_repository_registry:ArtifactRepositoryRegistry.get_artifact_repository", _DIVERTING
)
MLFLOW_ARTIFACTS_OF_A_RUN = Name(
    "mlflow.tracking._tracking_service.client:TrackingServiceClient._get_artifact_repo", _DIVERTING
)
MLFLOW_CREATE_EXPERIMENT = Name("mlflow.store.tracking.file_store:FileStore._create_experiment_with_id", _DIVERTING)
TRACKIO_REQUEST = Name("trackio.remote_client:RemoteClient.predict", _DIVERTING)
TRACKIO_WEBHOOK = Name("trackio.run:send_webhook", optional=True)
WANDB_API_REQUEST = Name("wandb.sdk.lib.service.service_connection:ServiceConnection.api_request", optional=True)
