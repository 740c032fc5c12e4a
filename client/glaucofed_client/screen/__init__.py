"""A web page on the loopback interface that scores uploaded images and stores none of them."""
