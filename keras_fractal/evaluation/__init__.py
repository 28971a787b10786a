"""What each network says of each image, and the scores and the cascade that follow from that."""
