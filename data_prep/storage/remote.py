from longtail.common.urls import SECRET_URL_VARIABLE as SECRET_URL_VARIABLE
